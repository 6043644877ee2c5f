"""What the text of an episode shows: its words, its errors, and how much it repeats itself."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self
from zlib import crc32

import numpy as np

TEXT_FEATURES = {
    "refused": "errors",
    "refusals": "errors",
    "refusal_share": "errors",
    "recent_refusals": "errors",
    "same_answer": "repetition",
    "same_answers": "repetition",
    "same_turns": "repetition",
    "new_words": "repetition",
    "mean_new_words": "repetition",
    "shared_words": "repetition",
    "distinct_words": "repetition",
    "longest_reply": "its length",
    "mean_reply": "its length",
    "typical_reply": "its length",
}
"""Each with the cause that an explanation gives for it. Stored scorers name them, so none may change."""

BUCKETS = 2**16
"""Words are hashed into so many, differently for the prompt, the replies and the answers."""
MOST_WORDS = 4096
"""Of one episode. With this limit and the next, the cost of a turn does not grow."""
_HEAD, _TAIL = 400, 200
"""The characters that are read of a long message."""

# On UTF-8: a word, a number, punctuation, or one character of a script that is written without spaces.
_WORD = re.compile(rb"(?:[a-z]+|[\xc2-\xdf].)+|\d+|[\xe0-\xff][\x80-\xbf]+|[^\w\s\x80-\xff]{1,2}")


class Said(NamedTuple):
    """The text of one turn."""

    reply: str
    action: str
    answer: str = ""


class Text(NamedTuple):
    """The text of an episode after one of its turns."""

    features: tuple[float, ...]
    """In the order of `TEXT_FEATURES`."""
    errors: int
    repeats: int
    """The counts that the simple rules read: answers that were errors, and actions tried before."""
    words: array
    """Those of this turn."""
    known: array
    """The episode's words, in the order of their first use. All its turns share this, and it grows."""
    length: int
    """How much of `known` there was at this turn."""


class TextReader:
    """Follows one episode. Live episodes and fitting both use it, so they cannot disagree."""

    def __init__(self, prompt: str = "") -> None:
        self._seen = {word >> 8 & 0xFFFF for word in _words(prompt)}
        self._known = array("H", sorted(self._seen))
        self._last_reply: set[int] = set()
        self._actions: set[int] = set()
        self._answers: set[int] = set()
        self._pairs: set[tuple[int, int]] = set()
        self._turns = self._errors = self._tokens = 0
        self._recent = self._novelty = self._longest = self._log_tokens = 0.0

    def after(self, said: Said, error: bool, tokens: int) -> Text:
        spoken = _words(said.reply)
        reply = {word & 0xFFFF for word in spoken}
        words = reply.union(word >> 16 for word in _words(said.answer))
        novelty = len(reply - self._seen) / max(1, len(reply))
        shared = len(reply & self._last_reply) / max(1, len(reply | self._last_reply))
        self._known.extend(sorted(words - self._seen)[: MOST_WORDS - len(self._known)])
        self._seen |= words
        self._last_reply = reply

        action, answer = hash(said.action), hash(said.answer)
        same_answer = answer in self._answers
        self._actions.add(action)
        self._answers.add(answer)
        self._pairs.add((action, answer))

        turns = self._turns = self._turns + 1
        self._errors += error
        self._recent += 0.4 * (error - self._recent)
        self._novelty += novelty
        self._tokens += tokens
        self._log_tokens += math.log1p(tokens)
        self._longest = max(self._longest, math.log1p(tokens))
        features = (
            float(error),
            math.log1p(self._errors),
            self._errors / turns,
            self._recent,
            float(same_answer),
            math.log1p(turns - len(self._answers)),
            math.log1p(turns - len(self._pairs)),
            novelty,
            self._novelty / turns,
            shared,
            len(reply) / max(1, len(spoken)),
            self._longest,
            math.log1p(self._tokens / turns),
            self._log_tokens / turns,
        )
        counts = self._errors, turns - len(self._actions)
        return Text(features, *counts, array("H", words), self._known, len(self._known))


def _words(text: str) -> list[int]:
    text = text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]} {text[-_TAIL:]}"
    return list(map(crc32, _WORD.findall(text.lower().encode(errors="replace"))))


@dataclass(frozen=True, eq=False)
class Bags:
    """A set of words for each row."""

    words: np.ndarray
    bounds: np.ndarray
    """`[rows + 1]`: where each row's begin."""

    @classmethod
    def of(cls, rows: Sequence[array]) -> Self:
        return cls(np.frombuffer(b"".join(rows), np.uint16), np.cumsum([0, *map(len, rows)]))

    def sums(self, weights: np.ndarray) -> np.ndarray:
        """`[BUCKETS, columns]` integers to `[rows, columns]`."""
        totals = np.zeros((len(self.words) + 1, weights.shape[1]), np.int64)
        np.cumsum(weights.take(self.words, axis=0), axis=0, out=totals[1:])
        return np.diff(totals[self.bounds], axis=0)


@dataclass(frozen=True, eq=False)
class TextRows:
    """Many `Text`s as arrays. The rows of an episode are together, and in order."""

    features: np.ndarray
    errors: np.ndarray
    repeats: np.ndarray
    words: Bags
    added: Bags
    """The words that the episode has used since its last row."""
    first: np.ndarray
    """For each row, the first of its episode."""

    @classmethod
    def of(cls, texts: Sequence[Text], episodes: np.ndarray) -> Self:
        """`episodes` numbers each row's episode, in rising order."""
        first = np.searchsorted(episodes, episodes)
        added = [
            text.known[texts[row - 1].length if row > start else 0 : text.length]
            for row, (text, start) in enumerate(zip(texts, first.tolist(), strict=True))
        ]
        values = chain.from_iterable(text.features for text in texts)
        features = np.fromiter(values, float).reshape(len(texts), len(TEXT_FEATURES))
        counts = np.array([text.errors for text in texts]), np.array([text.repeats for text in texts])
        return cls(features, *counts, Bags.of([text.words for text in texts]), Bags.of(added), first)


def so_far(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Running totals within each episode."""
    totals = values.cumsum(axis=0)
    return totals - (totals - values)[first]
