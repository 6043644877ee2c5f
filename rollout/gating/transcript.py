"""Turns an episode's messages into a checkpoint for each turn.

Each message is read once, so the cost of a turn does not grow with the episode.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from ...probes.features import OWN_SIGNAL, BehaviourReader, TextReader
from ..transcripts.messages import without_blocks
from .types import ANY_LAYER, Checkpoint, Counted, Message, Messages, Signal

# Stored scorers were fitted on these two patterns, so neither may change. The behaviour features read only
# the first, and the text features read both.
_ERROR = re.compile(
    r"(?<!no )(?<!0 )(\b(errors?|exception|failed)|(?-i:\wError|\wException))\b"
    r"(?!\W*(null|none|false|0\b|\"\"|\[\]))"
    r"|traceback|invalid|not found|\bcould ?n.?t|\bcan ?n.?t",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"provide a valid|not (a )?valid|unable to|no such|unknown (action|command|function|tool)|not allowed"
    r"|denied|nothing happens|does ?n.?t exist",
    re.IGNORECASE,
)
_ERROR_WITHIN = 120
"""Only this many characters of an answer are searched. Further on, such words are often in a document."""


class Reply(NamedTuple):
    text: str
    """The reasoning, the content and the tool calls."""
    action: str
    """The tool calls, or else what follows `Action:`."""
    length: int
    """The number of characters."""


class Transcript:
    """Follows one episode. A turn is an assistant message, with the messages that answer it."""

    def __init__(self, *, characters: bool = False, reads_text: bool = True) -> None:
        """With `characters`, counts of tokens are ignored. Without `reads_text`, the words are not read."""
        self.checkpoints: list[Checkpoint] = []
        self.tokens: list[int] = []
        self.prefilled: list[int] = []
        self.counted: Counted = "characters"
        self._only_characters = characters
        self._behaviour = BehaviourReader()
        self._text_reader = TextReader() if reads_text else None
        self._turn_starts: list[int] = []
        """Where each turn begins, in the messages or in the plain text."""
        self._actions: list[str] = []
        self._messages_read = 0
        self._plain_text = ""
        self._reply_characters = 0
        self._reply_tokens = 0
        self._context_tokens = 0
        """The length of the conversation up to the last reply."""
        self._prompt_characters = 0
        """What has been added to the conversation since the last reply."""

    def read(self, messages: Messages, signals: Mapping[str, Signal]) -> int:
        """Take in what is new, and return the number of the last turn. The `signals` are that turn's."""
        if isinstance(messages, str):
            return self._read_plain(messages, signals)
        first_new = self._messages_read
        new = _messages_from(messages, first_new)
        starts = [index for index, message in enumerate(new) if message["role"] == "assistant"]
        if not starts:
            return self._turn_of_known(messages)
        before_reply = _in_openai_form(new[: starts[0]])
        self._prompt_characters += _length(before_reply)
        if self._text_reader and not self.tokens:
            self._text_reader = TextReader(prompt_of(before_reply))
        # Unless they are the prompt, those messages are answers that came after the last check.
        late_answers = before_reply if first_new else []
        for start, end in zip(starts, [*starts[1:], len(new)], strict=True):
            answers = _in_openai_form(new[start + 1 : end])
            self._add_turn(
                reply=_in_openai_form([new[start]])[-1],
                answers=late_answers + answers,
                signals=signals if end == len(new) else {},
            )
            late_answers = []
            self._turn_starts.append(first_new + start)
            self._messages_read = first_new + end
            self._prompt_characters = _length(answers)
        return len(self.tokens)

    def read_unseen_reply(self, signals: Mapping[str, Signal]) -> None:
        """Count a last reply whose text the caller did not give."""
        self._add_turn(reply={}, answers=[], signals=signals)

    def _read_plain(self, text: str, signals: Mapping[str, Signal]) -> int:
        if self._plain_text.startswith(text):
            return bisect_left(self._turn_starts, len(text))
        known = self._plain_text
        if not text.startswith(known):  # a loop may rewrite the end, such as the opening of the next reply
            known = commonprefix([known, text])  # noqa: RUF071
        self._add_turn(reply={"content": text[len(known) :]}, answers=[], signals=signals, plain=True)
        self._turn_starts.append(len(known))
        self._plain_text = text
        return len(self.tokens)

    def _turn_of_known(self, messages: Sequence[Message]) -> int:
        """Return the last turn of messages that hold no new reply, as those of a retry do."""
        turn = bisect_left(self._turn_starts, len(messages))
        last = _in_openai_form([messages[self._turn_starts[turn - 1]]]) if turn else []
        if last and read_reply(last[-1]).action != self._actions[turn - 1]:
            raise ValueError("the messages changed; pass the whole episode, with new ones at the end")
        return turn

    def _add_turn(
        self, *, reply: Message, answers: list[Message], signals: Mapping[str, Signal], plain: bool = False
    ) -> None:
        # All input is checked before anything changes, so that a bad call loses nothing.
        given = {name: value for name, value in signals.items() if value is not None}
        logprobs = _vector("logprobs", given.pop("logprobs", [])).tolist()
        activations = _activations(given.pop("activation", {}))
        numbers = {name: as_number(f"the signal {name}", value) for name, value in given.items()}
        said = read_reply(reply)
        tokens = self._count_tokens(reply, said.length, given=numbers.pop("tokens", len(logprobs) or None))

        prompt_tokens = round(self._prompt_characters * self._reply_tokens / max(1, self._reply_characters))
        context_tokens = self._context_tokens + prompt_tokens + tokens
        self._context_tokens = int(numbers.pop("context_tokens", context_tokens))
        if self.counted != "characters":
            # Hidden reasoning inflates the tokens a character of the replies, but not those of the answers.
            prompt_tokens = min(prompt_tokens, self._prompt_characters // 3)

        texts = [text_of(answer.get("content")) for answer in answers]
        if "error" in numbers:
            error = bool(numbers.pop("error"))
            refused = error
        else:
            openings = [said.text] if plain else [text[:_ERROR_WITHIN] for text in texts]
            error = any(answer.get("is_error") for answer in answers) or any(map(_ERROR.search, openings))
            refused = error or any(map(_REFUSAL.search, openings))

        features = self._behaviour.read_turn(
            action=said.action,
            tokens=tokens,
            context_tokens=self._context_tokens,
            logprobs=logprobs,
            error=error,
            malformed=bool(numbers.pop("malformed", False)),
        )
        features.update((OWN_SIGNAL + name, value) for name, value in numbers.items())
        text = None
        if self._text_reader:
            text = self._text_reader.read_turn(
                reply=said.text, action=said.action, answer=" ".join(texts), refused=refused, tokens=tokens
            )
        self.tokens.append(tokens)
        self.prefilled.append(prompt_tokens)
        self._actions.append(said.action)
        checkpoint = Checkpoint(
            turn=len(self.tokens),
            tokens=self._reply_tokens,
            characters=self.counted == "characters",
            plain=plain,
            signals={name: value for name, value in features.items() if math.isfinite(value)},
            activations=activations,
            text=text,
        )
        self.checkpoints.append(checkpoint)

    def _count_tokens(self, reply: Message, length: int, *, given: float | None) -> int:
        """Return a reply's tokens, and add them to the totals. Tokens and characters are never mixed."""
        known = (reply.get("usage") or {}).get("completion_tokens") if given is None else given
        if known is None or self._only_characters:
            # A reply without a count is converted at the rate of those that had one.
            rate = self._reply_tokens / self._reply_characters if self._reply_characters else 1
            tokens = length * rate
        else:
            tokens = as_number("the count of tokens", known)
            if not 0 <= tokens < math.inf:
                raise ValueError(f"tokens is the count that this turn generated, so it cannot be {known}")
            if self.counted == "characters" and self.tokens:  # the first count converts the earlier turns
                self.tokens = [round(earlier * tokens / max(1, length)) for earlier in self.tokens]
                self._reply_tokens = sum(self.tokens)
                self._context_tokens = self._reply_tokens
                self._behaviour.generated = self._reply_tokens
            self.counted = "usage" if given is None else "tokens"
        self._reply_characters += length
        self._reply_tokens += round(tokens)
        return round(tokens)


def text_of(content: object) -> str:
    """Return the text of a message's content, which may be a list of parts. An image has none."""
    if isinstance(content, list | np.ndarray):
        return "".join(text_of(part.get("text") if isinstance(part, Mapping) else part) for part in content)
    return "" if content is None else str(content)


def prompt_of(messages: Sequence[Message]) -> str:
    """Join the messages before the first reply. A system message tells nothing, as all tasks share it."""
    return " ".join(text_of(each.get("content")) for each in messages if each["role"] != "system")


def read_reply(message: Message) -> Reply:
    reasoning = text_of(message.get("reasoning_content") or message.get("reasoning"))
    content = text_of(message.get("content"))
    calls = [] if message.get("tool_calls") is None else list(message["tool_calls"])
    called = ""
    for call in filter(None, [*calls, message.get("function_call")]):
        function = call.get("function", call) if isinstance(call, Mapping) else {"name": call}
        called += f"{function.get('name')}{function.get('arguments', '')}"
    parts = [part for part in (reasoning, content, called) if part]
    action = called or content.rpartition("Action:")[2]
    return Reply(text="\n".join(parts), action=action, length=sum(map(len, parts)))


def as_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be one number, not {value!r:.60}") from None


def _messages_from(messages: Sequence[Message], first: int) -> list[Message]:
    if isinstance(messages, Sequence | np.ndarray):
        new = [messages[index] for index in range(first, len(messages))]  # a deque cannot be sliced
        if all(isinstance(message, Mapping) and "role" in message for message in new):
            return new
    raise ValueError("messages must be a list of dicts that each have a `role`, or else a string")


def _in_openai_form(messages: list[Message]) -> list[Message]:
    """Only a list of parts or a `usage` can be in Anthropic's form, so most messages need no converting."""
    if any(isinstance(message.get("content"), list) or "usage" in message for message in messages):
        return without_blocks(messages)
    return messages


def _length(messages: Sequence[Message]) -> int:
    return sum(len(text_of(message.get("content"))) for message in messages)


def _activations(given: Signal) -> dict[int, np.ndarray]:
    layers = given if isinstance(given, Mapping) else {ANY_LAYER: given}
    if not all(isinstance(layer, int | np.integer) for layer in layers):
        raise ValueError(f"the keys of activation must be the layers' numbers, not {list(layers)!r:.60}")
    states = {int(layer): _vector("activation", each, np.float32) for layer, each in layers.items()}
    return {layer: state for layer, state in states.items() if np.isfinite(state).all()}


def _vector(name: str, value: object, dtype: type = np.float64) -> np.ndarray:
    try:
        vector = np.asarray(value, dtype).copy()  # the caller may reuse its buffer
    except (TypeError, ValueError):
        vector = None
    if vector is None or vector.ndim != 1:
        raise ValueError(
            f"{name} must be a flat list of numbers, or such an array on the CPU, not {value!r:.60}"
        )
    return vector
