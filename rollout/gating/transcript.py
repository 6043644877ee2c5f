"""Turns an episode's messages into a checkpoint for each turn.

Each message is read once, so the cost of a turn does not grow with the episode.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from ...probes.features import OWN_SIGNAL, BehaviourReader, TextReader
from ..transcripts.messages import prompt_of, read_reply, read_turn
from ..transcripts.objects import is_list
from .history import MessageHistory, Turn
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
_LEAST_OVERLAP = 16
_MOST_OVERLAP = 256
"""In plain text that has been trimmed, the end of the last turn is looked for by this many characters."""


class _Signals(NamedTuple):
    """The caller's signals for one turn. They are checked first, so that a bad call changes nothing."""

    logprobs: list[float]
    activations: dict[int, np.ndarray]
    numbers: dict[str, float]

    @classmethod
    def of(cls, signals: Mapping[str, Signal]) -> "_Signals":
        given = {name: value for name, value in signals.items() if value is not None}
        logprobs = _vector("logprobs", given.pop("logprobs")).tolist() if "logprobs" in given else []
        activations = _activations(given.pop("activation")) if "activation" in given else {}
        numbers = {name: as_number(f"the signal {name}", value) for name, value in given.items()}
        for name in ("tokens", "context_tokens"):
            if not 0 <= numbers.get(name, 0) < math.inf:
                raise ValueError(f"{name} is a count of tokens, so it cannot be {given[name]}")
        return cls(logprobs, activations, numbers)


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
        self._history = MessageHistory()
        self._prompt: Sequence[Message] = []
        self._plain_text = ""
        self._plain_starts: list[int] = []
        """Where each turn begins in the plain text."""
        self._reply_characters = 0
        self._reply_tokens = 0
        self._context_tokens = 0
        """The length of the conversation up to the last reply."""
        self._prompt_characters = 0
        """What has been added to the conversation since the last reply."""

    def read(self, messages: Messages, signals: Mapping[str, Signal], *, final: bool = False) -> int:
        """Take in what is new, and return the number of the last turn. The `signals` are that turn's.

        The messages are `final` if the episode is over.
        """
        if final and self._history.last_came_alone and not is_list(messages):
            return self.add(messages, (), signals)  # the last reply, in the form in which `add` takes one
        given = _Signals.of(signals)
        if isinstance(messages, str):
            return self._read_plain(messages, given)
        if not is_list(messages):
            raise ValueError("messages must be a list of dicts that each have a `role`, or else a string")
        news = self._history.follow(list(messages), final=final)
        self._add_turns(news.before, news.turns, given)
        return news.last_turn

    def add(self, reply: object, observations: Iterable[object], signals: Mapping[str, Signal]) -> int:
        """Take in one new turn, and return its number. `reply` may be a list that begins with the prompt."""
        given = _Signals.of(signals)
        messages = read_turn(reply, observations)
        start = [message["role"] for message in messages].index("assistant")
        turn = Turn(reply=messages[start], answers=messages[start + 1 :], source=reply)
        self._history.add(turn)
        self._add_turns(messages[:start], [turn], given)
        return len(self.tokens)

    def read_unseen_reply(self, signals: Mapping[str, Signal]) -> None:
        """Count a last reply whose text the caller did not give.

        A loop that uses `add` gives every reply, so it has one more only if there are signals for it.
        """
        if not self._history.last_came_alone or any(value is not None for value in signals.values()):
            self._add_turn(reply={}, answers=[], signals=_Signals.of(signals))

    def _add_turns(self, before: Sequence[Message], turns: Sequence[Turn], signals: _Signals) -> None:
        if not self.tokens:
            self._prompt = before or self._prompt  # it may have come in an earlier call, without a reply
        if not turns:
            return
        if self.tokens:
            late_answers = list(before)
            self._prompt_characters += _length(before)
        else:
            late_answers = []
            self._prompt_characters = _length(self._prompt)
            if self._text_reader:
                self._text_reader = TextReader(prompt_of(self._prompt))
            self._prompt = []
        for turn in turns:
            self._add_turn(
                reply=turn.reply,
                answers=late_answers + turn.answers,
                signals=signals if turn is turns[-1] else _Signals.of({}),
            )
            late_answers = []
            self._prompt_characters = _length(turn.answers)

    def _read_plain(self, text: str, signals: _Signals) -> int:
        if self._plain_text.startswith(text):
            return bisect_left(self._plain_starts, len(text))
        start = len(self._plain_text)
        if not text.startswith(self._plain_text):
            start = _start_of_new_text(text, known=self._plain_text)
            self._plain_starts = [min(earlier, start) for earlier in self._plain_starts]
        self._add_turn(reply={"content": text[start:]}, answers=[], signals=signals, plain=True)
        self._plain_starts.append(start)
        self._plain_text = text
        return len(self.tokens)

    def _add_turn(
        self, *, reply: Message, answers: Sequence[Message], signals: _Signals, plain: bool = False
    ) -> None:
        logprobs, activations, numbers = signals
        said = read_reply(reply)
        tokens = self._count_tokens(reply, said.length, given=numbers.pop("tokens", len(logprobs) or None))

        prompt_tokens = round(self._prompt_characters * self._reply_tokens / max(1, self._reply_characters))
        context_tokens = self._context_tokens + prompt_tokens + tokens
        self._context_tokens = int(numbers.pop("context_tokens", context_tokens))
        if self.counted != "characters":
            # Hidden reasoning inflates the tokens a character of the replies, but not those of the answers.
            prompt_tokens = min(prompt_tokens, self._prompt_characters // 3)

        texts = [answer["content"] or "" for answer in answers]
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
        known = reply.get("usage", {}).get("completion_tokens") if given is None else given
        if known is None or self._only_characters:
            # A reply without a count is converted at the rate of those that had one.
            rate = self._reply_tokens / self._reply_characters if self._reply_characters else 1
            tokens = length * rate
        else:
            tokens = known
            if self.counted == "characters" and self.tokens:  # the first count converts the earlier turns
                self.tokens = [round(earlier * tokens / max(1, length)) for earlier in self.tokens]
                self._reply_tokens = sum(self.tokens)
                self._context_tokens = self._reply_tokens
                self._behaviour.generated = self._reply_tokens
            self.counted = "usage" if given is None else "tokens"
        self._reply_characters += length
        self._reply_tokens += round(tokens)
        return round(tokens)


def as_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be one number, not {value!r:.60}") from None


def _start_of_new_text(text: str, *, known: str) -> int:
    """Find the new turn in a text whose earlier turns were trimmed, or whose end was rewritten."""
    unchanged = len(commonprefix([known, text]))  # noqa: RUF071
    # The last line may have been the opening of the next reply, which the loop has since replaced.
    for earlier in (known, known.rpartition("\n")[0]):
        size = min(_MOST_OVERLAP, len(earlier) - unchanged)
        while size >= _LEAST_OVERLAP:
            found = text.rfind(earlier[-size:], 0, len(text) - 1)
            if found >= 0 and found + size > unchanged:
                return found + size
            size //= 2
    return unchanged


def _length(messages: Sequence[Message]) -> int:
    return sum(len(message["content"] or "") for message in messages)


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
