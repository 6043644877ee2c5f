"""Turns the turns of an episode into the numbers that scorers read.

Live episodes and logs go through the same two readers, so a scorer sees in use what it saw in fitting.
Stored scorers name the features that they read, so a feature may be added, but never changed.
"""

import math
import re
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

BEHAVIOUR_FEATURES = {
    "logprob": "its log-probabilities",
    "earlier_logprob": "its log-probabilities",
    "least_logprob": "its log-probabilities",
    "reply_tokens": "its length",
    "generated_tokens": "its length",
    "context_tokens": "its length",
    "round": "its length",
    "error": "errors",
    "errors": "errors",
    "error_share": "errors",
    "repeats": "repetition",
    "retry": "errors",
    "retries": "errors",
}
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
"""These two map each feature to the cause that the explanation of a flag gives for it."""

OWN_SIGNAL = "signal:"
"""The prefix of a feature that the gate's caller supplies."""

BUCKETS = 2**16
"""Words are hashed into this many buckets."""

# These three limits keep the cost of a turn from growing with the episode.
MOST_WORDS = 4096
HEAD_CHARACTERS = 400
TAIL_CHARACTERS = 200

REMEMBERED_TEXTS = 256
"""The episodes of a group share their prompt and many answers, so the words of the latest texts are kept."""

# On UTF-8: a word, a number, one character of a script that is written without spaces, or punctuation.
_WORD = re.compile(rb"(?:[a-z]+|[\xc2-\xdf].)+|\d+|[\xe0-\xff][\x80-\xbf]+|[^\w\s\x80-\xff]{1,2}")


class BehaviourReader:
    """Follows the lengths, log-probabilities, errors and repeated actions of one episode."""

    def __init__(self) -> None:
        self.generated = 0
        self._turns = 0
        self._errors = 0
        self._retries = 0
        self._turns_with_logprobs = 0
        self._logprob_total = 0.0
        self._actions: set[str] = set()

    def read_turn(
        self,
        *,
        action: str,
        tokens: int,
        context_tokens: int,
        logprobs: Sequence[float],
        error: bool,
        malformed: bool,
    ) -> dict[str, float]:
        """Return the `BEHAVIOUR_FEATURES` after one more turn. Without `logprobs`, three of them are NaN."""
        logprob = sum(logprobs) / len(logprobs) if logprobs else math.nan
        earlier_logprob = logprob
        if self._turns_with_logprobs:
            earlier_logprob = self._logprob_total / self._turns_with_logprobs
        if math.isfinite(logprob):
            self._turns_with_logprobs += 1
            self._logprob_total += logprob
        tokens = max(1, tokens)
        self.generated += tokens
        self._turns += 1
        self._errors += error
        self._retries += malformed
        self._actions.add(action)
        return {
            "logprob": logprob,
            "earlier_logprob": earlier_logprob,
            "least_logprob": min(logprobs, default=math.nan),
            "reply_tokens": math.log(tokens),
            "generated_tokens": math.log(self.generated),
            "context_tokens": math.log(max(1, context_tokens)),
            "round": math.log(self._turns),
            "error": float(error),
            "errors": math.log1p(self._errors),
            "error_share": self._errors / self._turns,
            "repeats": math.log1p(self._turns - len(self._actions)),
            "retry": float(malformed),
            "retries": math.log1p(self._retries),
        }


class Text(NamedTuple):
    """What the text of an episode shows after one of its turns."""

    features: tuple[float, ...]
    """The values of `TEXT_FEATURES`, in that order."""
    errors: int
    """How many answers so far were errors or refusals."""
    repeats: int
    """How many actions so far had been tried before."""
    words: array
    """The hashed words of this turn."""
    episode_words: array
    """The hashed words of the episode, in the order of first use. All its turns share this growing array."""
    words_so_far: int
    """The length that `episode_words` had at this turn."""


class TextReader:
    """Follows the words, the refusals and the repetition in the text of one episode.

    A word falls into a different bucket in the prompt, in a reply and in an answer, since each of the three
    takes different bits of the word's hash.
    """

    def __init__(self, prompt: str = "") -> None:
        self._seen = {word >> 8 & 0xFFFF for word in _hashed_words(_shortened(prompt))}
        self._episode_words = array("H", sorted(self._seen))
        self._last_reply: set[int] = set()
        self._actions: set[int] = set()
        self._answers: set[int] = set()
        self._exchanges: set[tuple[int, int]] = set()
        self._turns = 0
        self._refusals = 0
        self._recent_refusals = 0.0
        self._new_words_total = 0.0
        self._tokens = 0
        self._log_tokens_total = 0.0
        self._log_longest = 0.0

    def read_turn(self, *, reply: str, action: str, answer: str, refused: bool, tokens: int) -> Text:
        written = _hashed_words(_shortened(reply))
        reply_words = {word & 0xFFFF for word in written}
        turn_words = reply_words.union(_answer_words(_shortened(answer)))
        new_words = len(reply_words - self._seen) / max(1, len(reply_words))
        shared_words = len(reply_words & self._last_reply) / max(1, len(reply_words | self._last_reply))
        room = MOST_WORDS - len(self._episode_words)
        self._episode_words.extend(sorted(turn_words - self._seen)[:room])
        self._seen |= turn_words
        self._last_reply = reply_words

        # Only hashes are kept, since an answer can be a whole document.
        same_answer = hash(answer) in self._answers
        self._actions.add(hash(action))
        self._answers.add(hash(answer))
        self._exchanges.add((hash(action), hash(answer)))

        self._turns += 1
        self._refusals += refused
        self._recent_refusals += 0.4 * (refused - self._recent_refusals)
        self._new_words_total += new_words
        self._tokens += tokens
        self._log_tokens_total += math.log1p(tokens)
        self._log_longest = max(self._log_longest, math.log1p(tokens))
        features = {
            "refused": float(refused),
            "refusals": math.log1p(self._refusals),
            "refusal_share": self._refusals / self._turns,
            "recent_refusals": self._recent_refusals,
            "same_answer": float(same_answer),
            "same_answers": math.log1p(self._turns - len(self._answers)),
            "same_turns": math.log1p(self._turns - len(self._exchanges)),
            "new_words": new_words,
            "mean_new_words": self._new_words_total / self._turns,
            "shared_words": shared_words,
            "distinct_words": len(reply_words) / max(1, len(written)),
            "longest_reply": self._log_longest,
            "mean_reply": math.log1p(self._tokens / self._turns),
            "typical_reply": self._log_tokens_total / self._turns,
        }
        return Text(
            features=tuple(map(features.__getitem__, TEXT_FEATURES)),
            errors=self._refusals,
            repeats=self._turns - len(self._actions),
            words=array("H", turn_words),
            episode_words=self._episode_words,
            words_so_far=len(self._episode_words),
        )


def _shortened(text: str) -> str:
    if len(text) <= HEAD_CHARACTERS + TAIL_CHARACTERS:
        return text
    return f"{text[:HEAD_CHARACTERS]} {text[-TAIL_CHARACTERS:]}"


@lru_cache(maxsize=REMEMBERED_TEXTS)
def _hashed_words(text: str) -> tuple[int, ...]:
    words = _WORD.findall(text.lower().encode(errors="replace"))
    return tuple(map(crc32, words))


@lru_cache(maxsize=REMEMBERED_TEXTS)
def _answer_words(answer: str) -> tuple[int, ...]:
    return tuple(word >> 16 for word in _hashed_words(answer))
