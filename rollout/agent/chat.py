"""A conversation as token ids that only ever grow.

Chat templates are not append-only, and decoding then encoding a reply can change its ids. So the template is
rendered once, around placeholders, to learn the text between turns; replies are never rendered.
"""

import copy
import re
from typing import Any

from ...envs import Prompt
from ...envs.prompt import after_thinking
from ..types import Episode
from .template import Template

Message = dict[str, Any]

_FIRST = "@@doomcut-first@@"
REPLY = "@@doomcut-reply@@"
_NEXT = "@@doomcut-next@@"


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        prompt: Prompt,
        template_kwargs: dict[str, Any] | None = None,
        eos_tokens: frozenset[int] = frozenset(),
    ) -> None:
        if not tokenizer.chat_template:
            raise ValueError(f"{tokenizer.name_or_path} has no chat template; use an instruction-tuned model")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{tokenizer.name_or_path} needs a tokenizer from the `tokenizers` library")
        self.prompt = prompt
        self._eos: int = tokenizer.eos_token_id
        # Three times as fast as through transformers. A copy, since transformers changes its settings.
        self._tokenizer = copy.deepcopy(tokenizer.backend_tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._shared_ids = list(range(max(tokenizer.get_vocab().values()) + 1))
        """One int object for each token, which makes thousands of open episodes small and quick to copy."""
        special = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._special = re.compile("|".join(map(re.escape, special.values())) or "(?!)")

        self.render = Template(tokenizer, template_kwargs or {})

        def render(*turns: tuple[str, str]) -> str:
            return self.render(prompt.messages() + [{"role": role, "content": text} for role, text in turns])

        self._before_first, _, self._after_first = render(("user", _FIRST)).partition(_FIRST)
        self._opening: list[int] = []
        controls = list(self._special.finditer(self._before_first))
        if controls:
            # No token spans a control token, so what comes before the last one is encoded once and for all.
            self._opening = self.encode(self._before_first[: controls[-1].end()])[:-1]
            self._before_first = self._before_first[controls[-1].start() :]
        after_reply = render(("user", _FIRST), ("assistant", REPLY), ("user", _NEXT)).partition(REPLY)[2]
        self._before_next, found, self._after_next = after_reply.partition(_NEXT)
        if not found:
            raise ValueError(f"the chat template of {tokenizer.name_or_path} drops or rewrites earlier turns")

        self.end_of_turn: int | None = next((t for t in self.encode(self._before_next) if t in special), None)
        self.enders = frozenset({self.end_of_turn, tokenizer.eos_token_id, *eos_tokens} - {None})
        self._final = self.render.final_marker(special.get(self.end_of_turn or -1))
        if self._final and self.end_of_turn != self._eos:
            # With such a template the token also ends the reasoning, so it cannot end a reply.
            self.enders -= {self.end_of_turn}
        self.stop_tokens: frozenset[int] = self.enders
        # A line break cannot end a reply that the template has begun with a thinking block.
        self.opens_thinking = "<think>" in self._after_first.rpartition("</think>")[2]
        if prompt.action_format == "bare" and not (self.opens_thinking or self._final):
            pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
            self.stop_tokens |= {token for token, piece in enumerate(pieces) if "\n" in piece}

    def begin(self, observation: str) -> list[int]:
        """The ids of the first turn's prompt."""
        return self._opening + self._wrap(self._before_first, observation, self._after_first)

    def follow(self, reply: list[int], observation: str) -> list[int]:
        """The ids that close a reply, show an observation and open the next reply."""
        return self.closing(reply, self._wrap(self._before_next, observation, self._after_next))

    def closing(self, reply: list[int], ids: list[int]) -> list[int]:
        """Return the `ids` that a template puts after a reply, less those that the reply sampled itself."""
        if self.end_of_turn in ids and (
            reply[-1] == self.end_of_turn or (self._final and reply[-1] in self.enders)
        ):
            return ids[ids.index(self.end_of_turn) + 1 :]
        return ids

    def read(self, reply: list[int]) -> str:
        """A reply's text, for the action parser alone."""
        words = reply[:-1] if reply[-1] in self.enders else reply
        return self._tokenizer.decode(words, skip_special_tokens=False)

    def said(self, reply: list[int]) -> str | None:
        """Return a reply's text without the reasoning that the template marks, or None if that is all."""
        text = self.read(reply)
        if self._final:
            return text.rpartition(self._final)[2] if self._final in text else None
        return None if self.opens_thinking and "</think>" not in text else text

    def stopped_in_thought(self, reply: list[int]) -> bool:
        """Whether the line break that ends a bare action has ended a line of reasoning instead."""
        if reply[-1] in self.enders:
            return False
        text = self.read(reply).lstrip()
        return text.startswith("<think>") and not (after_thinking(text) or "").strip()

    def messages(self, episode: Episode) -> tuple[list[Message], list[Message]]:
        """The prompt and the rest, in OpenAI's format, for a reward function. The rest ends on a reply."""
        rest: list[Message] = []
        for turn in episode.replies:
            text = self.read(episode.token_ids[turn.start : turn.start + turn.tokens])
            rest += [{"role": "assistant", "content": text}, {"role": "user", "content": turn.observation}]
        return [*self.prompt.messages(), {"role": "user", "content": episode.first_observation}], rest[:-1]

    def write(self, text: str) -> list[int]:
        """The ids of a reply as the model should give it: for demonstrations."""
        text = f"</think>\n\n{text}" if self.opens_thinking and "</think>" not in text else text
        return [*self.encode(text), self._eos if self.end_of_turn is None else self.end_of_turn]

    def defused(self, text: str) -> str:
        """Put a zero-width space into the name of each control token, so that it is encoded as text."""
        return self._special.sub(lambda name: f"{name[0][0]}\u200b{name[0][1:]}", text)

    def _wrap(self, before: str, observation: str, after: str) -> list[int]:
        if not self._special.search(observation):
            return self.encode(before + observation + after)
        # An observation may quote the policy, whose text must not turn into control tokens.
        return self.encode(before) + self.encode(observation, as_text=True) + self.encode(after)

    def encode(self, text: str, as_text: bool = False) -> list[int]:
        self._tokenizer.encode_special_tokens = as_text
        [encoded] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return [self._shared_ids[token] for token in encoded.ids]
