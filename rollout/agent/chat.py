"""A conversation as token ids that only ever grow.

Chat templates are not append-only, and decoding then encoding a reply can change its ids. So the template is
rendered once, around placeholders, to learn the text between turns; replies are never rendered.
"""

import copy
import uuid
from typing import Any

from tokenizers import AddedToken

from ...envs import Prompt
from ...envs.prompt import after_thinking
from ..types import Episode
from .reasoning import find_reasoning
from .template import TAGS, Template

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
        self.render = Template(tokenizer, template_kwargs or {})
        self.controls = self.render.controls
        self._quote = uuid.uuid4().hex
        """Stands on both sides of text that `encode` must keep as text. No environment can guess it."""
        added = tokenizer.added_tokens_decoder
        # Only special tokens can be encoded as text, so the copy has every control token as one.
        self._tokenizer.add_special_tokens(
            [_as_special(added[token]) for token in self.controls if not added[token].special]
        )

        def render(*turns: tuple[str, str]) -> str:
            return self.render(prompt.messages() + [{"role": role, "content": text} for role, text in turns])

        self._before_first, _, self._after_first = render(("user", _FIRST)).partition(_FIRST)
        self._opening: list[int] = []
        controls = list(self.render.control.finditer(self._before_first))
        if controls:
            # No token spans a control token, so what comes before the last one is encoded once and for all.
            self._opening = self.encode(self._before_first[: controls[-1].end()])[:-1]
            self._before_first = self._before_first[controls[-1].start() :]
        after_reply = render(("user", _FIRST), ("assistant", REPLY), ("user", _NEXT)).partition(REPLY)[2]
        self._before_next, found, self._after_next = after_reply.partition(_NEXT)
        if not found:
            raise ValueError(f"the chat template of {tokenizer.name_or_path} drops or rewrites earlier turns")

        between = [token for token in self.encode(self._before_next) if token in self.controls]
        # A tag such as `</answer>` closes a part of the reply, and not the turn.
        closers = [token for token in between if added[token].special or "</" not in self.controls[token]]
        self.end_of_turn: int | None = closers[0] if closers else None
        self._reasoning = find_reasoning(
            self.render,
            end_of_turn=self.controls[closers[0]] if closers else None,
            ends_on_eos=not {self._eos, *eos_tokens}.isdisjoint(between),
        )
        self._final = self._reasoning.answer_header if self._reasoning else None
        self.enders = frozenset({self.end_of_turn, self._eos, *eos_tokens} - {None})
        self._end_of_thought = (
            self._tokenizer.token_to_id(self._reasoning.closer) if self._reasoning else None
        )
        if self._end_of_thought != self._eos:
            # A token that ends the reasoning cannot end a reply, even if it closes every other message.
            self.enders -= {self._end_of_thought}
        self.stop_tokens: frozenset[int] = self.enders
        # A line break cannot end a reply that the template has begun with a thinking block.
        self.opens_thinking = "<think>" in self._after_first.rpartition("</think>")[2]
        if prompt.action_format == "bare" and not (self.opens_thinking or self._final):
            pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
            self.stop_tokens |= {token for token, piece in enumerate(pieces) if "\n" in piece}

    def begin(self, observation: str) -> list[int]:
        """The ids of the first turn's prompt."""
        return self._opening + self.encode(self._before_first + self.quoted(observation) + self._after_first)

    def follow(self, reply: list[int], observation: str) -> list[int]:
        """The ids that close a reply, show an observation and open the next reply."""
        return self.closing(
            reply, self.encode(self._before_next + self.quoted(observation) + self._after_next)
        )

    def closing(self, reply: list[int], ids: list[int]) -> list[int]:
        """Return the `ids` that a template puts after a reply, less those that the reply sampled itself."""
        if self.end_of_turn in ids and (
            reply[-1] == self.end_of_turn or (self._final and reply[-1] in self.enders)
        ):
            return ids[ids.index(self.end_of_turn) + 1 :]
        return ids

    def read(self, reply: list[int]) -> str:
        """A reply's text, for the action parser alone."""
        return self.decode(reply[:-1] if reply[-1] in self.enders else reply)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def said(self, reply: list[int]) -> str | None:
        """Return a reply's text without the reasoning that the template marks, or None if that is all."""
        text = self.read(reply)
        if self._reasoning:
            return self._reasoning.answer_in(text)
        if self.opens_thinking:
            return f"<think>{text}" if "</think>" in text else None
        return text

    def stopped_in_thought(self, reply: list[int]) -> bool:
        """Whether the token that would end an action has ended a line or a message of reasoning instead."""
        if self._final and reply[-1] == self._end_of_thought:
            return self.said(reply) is None
        if reply[-1] in self.enders:
            return False
        if self._reasoning and self._reasoning.opener and self._reasoning.opener in self.read(reply):
            return not (self.said(reply) or "").strip()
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
        ender = self._eos
        if self.end_of_turn is not None and self.end_of_turn in self.enders:
            ender = self.end_of_turn
        if self._final:
            text = self._final + text
        text = f"</think>\n\n{text}" if self.opens_thinking and "</think>" not in text else text
        return [*self.encode(text), ender]

    def has_control(self, text: str, but_tags: bool = False) -> bool:
        """Return whether the text holds the name of a control token."""
        return bool(self.render.control.search(TAGS.sub(" ", text) if but_tags else text))

    def quoted(self, text: str) -> str:
        """Mark an environment's text, so that `encode` turns none of it into control tokens."""
        return f"{self._quote}{text}{self._quote}" if self.has_control(text) else text

    def defused(self, text: str) -> str:
        """Put a zero-width space into each control token's name, for an encoder that knows no `quoted`."""
        return self.render.control.sub(lambda name: f"{name[0][0]}\u200b{name[0][1:]}", text)

    def encode(self, text: str) -> list[int]:
        ids = []
        for index, piece in enumerate(text.split(self._quote)):
            ids += self._encode_as_text(piece) if index % 2 else self._encode(piece, as_text=False)
        return ids

    def _encode_as_text(self, text: str) -> list[int]:
        ids = self._encode(text, as_text=True)
        if self.controls.keys() & ids:  # a SentencePiece vocabulary may hold the names as words too
            return self._encode(self.defused(text), as_text=True)
        return ids

    def _encode(self, text: str, as_text: bool) -> list[int]:
        self._tokenizer.encode_special_tokens = as_text
        [encoded] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return [self._shared_ids[token] for token in encoded.ids]


def _as_special(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
        special=True,
    )
