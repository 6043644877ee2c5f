"""From OpenAI-format messages to named signals. Each message is read once, so a turn's cost does not grow."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from ...probes.features import BEHAVIOUR_FEATURES, OWN_SIGNAL, Behaviour
from ...probes.text import Said, Text, TextReader
from ..transcripts.messages import without_blocks
from .outcome import Counted

Message = Mapping[str, Any]
Messages = Sequence[Message] | str
"""The whole episode so far: its messages, or its plain text."""
Signal = float | Sequence[float] | np.ndarray | Mapping[int, np.ndarray] | None

ANY_LAYER = 0
"""The key of an activation that came without its layer's number."""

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
"""Further wording, for the text features. Stored scorers hold `_ERROR` to what it was fitted as."""
_ERROR_WITHIN = 120
"""Characters from an observation's start. Further on, such words are more often part of a document."""


class Checkpoint(NamedTuple):
    """What is known at a decision."""

    turn: int
    tokens: int
    """Generated so far."""
    characters: bool
    """Whether characters stand in for tokens."""
    plain: bool
    """Whether it was read from plain text, in which prompts, replies and answers run together."""
    signals: dict[str, float]
    """The behaviour features and the caller's own numbers. One that is unknown or not finite is left out."""
    activations: dict[int, np.ndarray]
    """Layer to float32 `[width]`. One that is not finite is left out."""
    text: Text | None = None
    """None where no scorer will read it, and in the window of a gate of format version 2."""

    def __reduce__(self) -> tuple[object, ...]:
        """Ray sends bytes many times faster than small arrays."""
        states = {layer: state.tobytes() for layer, state in self.activations.items()}
        return _unpickled, (self[:-2], states, self.text)


def _unpickled(fields: tuple[object, ...], states: dict[int, bytes], text: Text | None) -> Checkpoint:
    activations = {layer: np.frombuffer(each, np.float32) for layer, each in states.items()}
    return Checkpoint._make([*fields, activations, text])


class Transcript:
    """Follows one episode. A turn is an assistant message, with the messages that answer it."""

    def __init__(self, characters: bool = False, text: bool = True) -> None:
        """With `characters`, counts of tokens are ignored. Without `text`, the words are not read."""
        self.checkpoints: list[Checkpoint] = []
        self.tokens: list[int] = []
        self.prefilled: list[int] = []
        self.counted: Counted = "characters"
        self._characters, self._behaviour = characters, Behaviour()
        self._reader = TextReader() if text else None
        self._starts: list[int] = []
        """Where each turn begins in the messages, or in the text."""
        self._actions: list[str] = []
        self._read, self._text = 0, ""
        self._context = self._unseen = self._written = self._generated = 0
        """Tokens up to the last reply; characters since; and the replies' characters and tokens."""

    def read(self, messages: Messages, signals: Mapping[str, Signal]) -> int:
        """Take in what is new, and return the number of the last turn. The `signals` are that turn's."""
        if isinstance(messages, str):
            if self._text.startswith(messages):
                return bisect_left(self._starts, len(messages))
            # A loop may have rewritten the end of the last text, such as the opening of the next reply.
            known = self._text if messages.startswith(self._text) else commonprefix([self._text, messages])  # noqa: RUF071
            text = messages[len(known) :]
            self._add({"content": text}, [], signals, plain=True)
            self._starts.append(len(messages) - len(text))
            self._text = messages
            return len(self.tokens)
        listed = isinstance(messages, Sequence | np.ndarray)
        new = [messages[index] for index in range(self._read, len(messages))] if listed else []
        if not listed or not all(isinstance(message, Mapping) and "role" in message for message in new):
            raise ValueError("messages must be a list of dicts that each have a `role`, or else a string")
        replies = [index for index, message in enumerate(new) if message["role"] == "assistant"]
        if not replies:
            turn = bisect_left(self._starts, len(messages))
            last = without_blocks([messages[self._starts[turn - 1]]]) if turn else []
            if last and read_reply(last[-1])[1].action != self._actions[turn - 1]:
                raise ValueError("the messages changed; pass the whole episode, with new ones at the end")
            return turn
        # These are the prompt, or answers that came after the last check.
        before, first = without_blocks(new[: replies[0]]), self._read
        self._unseen += _length(before)
        if self._reader and not self.tokens:
            self._reader = TextReader(prompt_of(before))
        for start, end in zip(replies, [*replies[1:], len(new)], strict=True):
            reply, answers = without_blocks([new[start]])[-1], without_blocks(new[start + 1 : end])
            late = before if first and start == replies[0] else []
            self._add(reply, [*late, *answers], signals if end == len(new) else {})
            self._starts.append(first + start)
            self._read, self._unseen = first + end, _length(answers)
        return len(self.tokens)

    def read_last(self, signals: Mapping[str, Signal]) -> None:
        """Count a last reply whose text is unknown."""
        self._add({}, [], signals)

    def _add(
        self, reply: Message, answers: Sequence[Message], signals: Mapping[str, Signal], plain: bool = False
    ) -> None:
        given = {name: value for name, value in signals.items() if value is not None}
        logprobs = _vector("logprobs", given.pop("logprobs", [])).tolist()
        activations = _activations(given.pop("activation", {}))
        numbers = {name: as_number(f"the signal {name}", value) for name, value in given.items()}
        (length, said), count = read_reply(reply), numbers.pop("tokens", len(logprobs) or None)
        usage = (reply.get("usage") or {}).get("completion_tokens")
        # A reply without a count is converted at the rate of those that have one, so that units never mix.
        rate = self._generated / self._written if self._written else 1
        tokens = length * rate
        if not self._characters and (known := usage if count is None else count) is not None:
            if not 0 <= (tokens := as_number("the count of tokens", known)) < math.inf:
                raise ValueError(f"tokens is the count that this turn generated, so it cannot be {known}")
            if self.counted == "characters" and self.tokens:
                self.tokens = [round(earlier * tokens / max(1, length)) for earlier in self.tokens]
                self._generated = self._behaviour.generated = self._context = sum(self.tokens)
            self.counted = "usage" if count is None else "tokens"
        tokens = round(tokens)
        self._written, self._generated = self._written + length, self._generated + tokens
        prompt = round(self._unseen * self._generated / max(1, self._written))
        self._context = int(numbers.pop("context_tokens", self._context + prompt + tokens))
        texts = [text_of(answer.get("content")) for answer in answers]
        if "error" in numbers:
            error = refused = bool(numbers.pop("error"))
        else:
            openings = [said.reply] if plain else [text[:_ERROR_WITHIN] for text in texts]
            error = any(answer.get("is_error") for answer in answers) or any(map(_ERROR.search, openings))
            refused = error or any(map(_REFUSAL.search, openings))
        faults = error, bool(numbers.pop("malformed", False))
        features = self._behaviour.after(logprobs, self._context, said.action, *faults, tokens).tolist()
        said = said._replace(answer=" ".join(texts))
        text = self._reader and self._reader.after(said, refused, tokens)
        own = ((OWN_SIGNAL + name, value) for name, value in numbers.items())
        named = [*zip(BEHAVIOUR_FEATURES, features, strict=True), *own]
        finite = {name: value for name, value in named if math.isfinite(value)}
        self.tokens.append(tokens)
        # Hidden reasoning inflates the rate, which says nothing of the observations.
        self.prefilled.append(prompt if self.counted == "characters" else min(prompt, self._unseen // 3))
        self._actions.append(said.action)
        turn, characters = len(self.tokens), self.counted == "characters"
        self.checkpoints.append(
            Checkpoint(turn, self._generated, characters, plain, finite, activations, text)
        )


def text_of(content: object) -> str:
    if isinstance(content, list | np.ndarray):  # parts, of which an image has no text
        return "".join(text_of(part.get("text") if isinstance(part, Mapping) else part) for part in content)
    return "" if content is None else str(content)


def prompt_of(messages: Sequence[Message]) -> str:
    """Of those before the first reply. A system message is the same for every task, and so tells nothing."""
    return " ".join(text_of(each.get("content")) for each in messages if each["role"] != "system")


def read_reply(message: Message) -> tuple[int, Said]:
    """Its length in characters, and its text. The action is the tool calls, or what follows `Action:`."""
    text, calls = text_of(message.get("content")), message.get("tool_calls")
    thinking = text_of(message.get("reasoning_content") or message.get("reasoning"))
    called = ""
    for call in filter(None, [*(() if calls is None else calls), message.get("function_call")]):
        function = call.get("function", call) if isinstance(call, Mapping) else {"name": call}
        called += f"{function.get('name')}{function.get('arguments', '')}"
    parts, action = (thinking, text, called), called or text.rpartition("Action:")[2]
    return sum(map(len, parts)), Said("\n".join(filter(None, parts)), action)


def _length(messages: Sequence[Message]) -> int:
    return sum(len(text_of(message.get("content"))) for message in messages)


def _activations(given: Signal) -> dict[int, np.ndarray]:
    layers = given if isinstance(given, Mapping) else {ANY_LAYER: given}
    if not all(isinstance(layer, int | np.integer) for layer in layers):
        raise ValueError(f"the keys of activation must be the layers' numbers, not {list(layers)!r:.60}")
    states = {int(layer): _vector("activation", each, np.float32) for layer, each in layers.items()}
    return {layer: state for layer, state in states.items() if np.isfinite(state).all()}


def as_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be one number, not {value!r:.60}") from None


def _vector(name: str, value: object, kind: type = np.float64) -> np.ndarray:
    try:
        if (vector := np.asarray(value, kind).copy()).ndim == 1:
            return vector
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be a flat list of numbers, or such an array on the CPU, not {value!r:.60}")
