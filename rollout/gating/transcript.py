"""From OpenAI-format messages to named signals. Each message is read once, so a turn's cost does not grow."""

import math
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...probes.features import BEHAVIOUR_FEATURES, OWN_SIGNAL, Behaviour
from .outcome import Counted

Message = Mapping[str, Any]
Messages = Sequence[Message] | str
"""The whole episode so far: its messages, or its plain text."""
Signal = float | Sequence[float] | np.ndarray | Mapping[int, np.ndarray] | None

ANY_LAYER = 0
"""The key of an activation that came without its layer's number."""

_ERROR = re.compile(
    r"(error|exception)\b(?!\W+(null|none|false))|traceback|invalid|failed|not found|could ?n.?t|can ?n.?t",
    re.IGNORECASE,
)
_ERROR_WITHIN = 120
"""Characters from an observation's start. Further on, such words are more often part of a document."""


class Checkpoint(NamedTuple):
    """What is known at a decision."""

    turn: int
    tokens: int
    """Generated so far."""
    characters: bool
    """Whether characters stand in for tokens."""
    signals: dict[str, float]
    """The behaviour features and the caller's own numbers. One that is unknown or not finite is left out."""
    activations: dict[int, np.ndarray]
    """Layer to `[width]`."""


class Transcript:
    """Follows one episode. A turn is an assistant message, with the messages that answer it."""

    def __init__(self, characters: bool = False) -> None:
        """With `characters`, counts of tokens are ignored."""
        self.checkpoints: list[Checkpoint] = []
        self.tokens: list[int] = []
        self.prefilled: list[int] = []
        self.counted: Counted = "characters"
        self._characters, self._behaviour = characters, Behaviour()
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
            text = messages.removeprefix(self._text)
            self._add({"content": text}, bool(_ERROR.search(text)), signals)
            self._starts.append(len(messages) - len(text))
            self._text = messages
            return len(self.tokens)
        new = messages[self._read :] if isinstance(messages, Sequence) else [messages]
        if not isinstance(messages, Sequence) or not all(isinstance(m, Mapping) and "role" in m for m in new):
            raise ValueError("messages must be a list of dicts that each have a `role`, or else a string")
        replies = [index for index, message in enumerate(new) if message["role"] == "assistant"]
        if not replies:
            turn = bisect_left(self._starts, len(messages))
            if turn and _reply(messages[self._starts[turn - 1]])[1] != self._actions[turn - 1]:
                raise ValueError("the messages changed; pass the whole episode, with new ones at the end")
            return turn
        self._unseen += sum(len(_text(message.get("content"))) for message in new[: replies[0]])
        first = self._read
        for start, end in zip(replies, [*replies[1:], len(new)], strict=True):
            answers = [(_text(each.get("content")), each.get("is_error")) for each in new[start + 1 : end]]
            error = any(marked or _ERROR.search(text[:_ERROR_WITHIN]) for text, marked in answers)
            self._add(new[start], error, signals if end == len(new) else {})
            self._starts.append(first + start)
            self._read, self._unseen = first + end, sum(len(text) for text, _ in answers)
        return len(self.tokens)

    def read_last(self, signals: Mapping[str, Signal]) -> None:
        """Count a last reply whose text is unknown."""
        self._add({}, False, signals)

    def _add(self, reply: Message, error: bool, signals: Mapping[str, Signal]) -> None:
        given = {name: value for name, value in signals.items() if value is not None}
        logprobs, states = (
            _vector("logprobs", given.pop("logprobs", [])).tolist(),
            given.pop("activation", {}),
        )
        layers = states if isinstance(states, Mapping) else {ANY_LAYER: states}
        activations = {layer: _vector("activation", each, np.float32) for layer, each in layers.items()}
        numbers = {name: as_number(f"the signal {name}", value) for name, value in given.items()}
        (length, action), count = _reply(reply), numbers.pop("tokens", len(logprobs) or None)
        usage = (reply.get("usage") or {}).get("completion_tokens")
        # A reply without a count is converted at the rate of the earlier ones, so that units never mix.
        rate = self._generated / self._written if self._written else 1
        tokens = length * rate
        if not self._characters and (known := usage if count is None else count) is not None:
            if not 0 <= (tokens := as_number("the count of tokens", known)) < math.inf:
                raise ValueError(f"tokens is the count that this turn generated, so it cannot be {known}")
            self.counted = "usage" if count is None else "tokens"
        tokens = round(tokens)
        self._written, self._generated = self._written + length, self._generated + tokens
        prompt = round(self._unseen * self._generated / max(1, self._written))
        self._context = int(numbers.pop("context_tokens", self._context + prompt + tokens))
        faults = bool(numbers.pop("error", error)), bool(numbers.pop("malformed", False))
        features = self._behaviour.after(logprobs, self._context, action, *faults, tokens).tolist()
        named = [
            *zip(BEHAVIOUR_FEATURES, features, strict=True),
            *((OWN_SIGNAL + n, v) for n, v in numbers.items()),
        ]
        finite = {name: value for name, value in named if math.isfinite(value)}
        self.tokens.append(tokens)
        self.prefilled.append(prompt)
        self._actions.append(action)
        turn, characters = len(self.tokens), self.counted == "characters"
        self.checkpoints.append(Checkpoint(turn, self._generated, characters, finite, activations))


def _text(content: object) -> str:
    if isinstance(content, list):  # parts, of which an image has no text
        return "".join(_text(part.get("text") if isinstance(part, Mapping) else part) for part in content)
    return "" if content is None else str(content)


def _reply(message: Message) -> tuple[int, str]:
    """Its length in characters, and its action: the tool calls, or else what follows its last `Action:`."""
    text, thinking = (
        _text(message.get("content")),
        message.get("reasoning_content") or message.get("reasoning"),
    )
    calls = (
        c.get("function", c) if isinstance(c, Mapping) else {"name": c}
        for c in message.get("tool_calls") or ()
    )
    called = "".join(f"{call.get('name')}{call.get('arguments', '')}" for call in calls)
    return len(text) + len(_text(thinking)) + len(called), called or text.rpartition("Action:")[2]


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
