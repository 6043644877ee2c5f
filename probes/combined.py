"""Applies the scorer `combined`, which forecasts an episode's chance of failure and its remaining tokens.

Both forecasts are linear models over the same standardised inputs: behaviour, text, the outputs of two
models of the wording, the task's history, and any probe or signal of the caller's.
"""

import base64
from array import array
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, model_validator
from scipy.special import expit, log_expit

from .features import BEHAVIOUR_FEATURES, BUCKETS, OWN_SIGNAL, TEXT_FEATURES, Text
from .history import HISTORY_FEATURES, Past, StoredHistory, TypicalEpisode, history_features
from .rows import Rows, running_totals

WORD_FEATURES = ("turn_words_failure", "turn_words_cost", "all_words_failure", "all_words_cost")
MEMORY = "recent_words_failure"
"""This input adds up `turn_words_failure` over the turns so far, so that the same sign counts each time."""
FADE = 0.85
"""In that sum, each earlier turn counts this much of the one after it."""
CAUSES = {
    **BEHAVIOUR_FEATURES,
    **TEXT_FEATURES,
    **dict.fromkeys(HISTORY_FEATURES, "the task's history"),
    **dict.fromkeys((*WORD_FEATURES, MEMORY), "its wording"),
    "probe": "its hidden state",
}
CLIP = 2.5
"""Inputs are clipped at this many standard deviations, so that one odd value cannot decide alone."""

Ranking = Literal["forecast", "token_cap", "turn_cap", "error_count"]
"""What the priority is: a function of the two forecasts, or the count that a simple rule reads."""
LIMITS: dict[Ranking, str] = {
    "token_cap": "it has reached the token cap",
    "turn_cap": "it has reached the turn cap",
    "error_count": "it has reached the limit on errors",
}

_WORD_ROW = np.dtype([("word", "<u2"), ("weights", "<i2", 2)])


class Prediction(NamedTuple):
    """Both fields are numbers for one decision, or `[rows]` arrays for many."""

    failure: Any
    priority: Any
    """The logarithm of what an abort would save, over the chance that it destroys a success."""


class WordModel(BaseModel, frozen=True):
    """Gives each known word a weight for failure and one for cost. They are integers, so sums are exact."""

    rows: str
    """Each word with its two weights, packed and in base 64."""
    unit: FiniteFloat
    """The real value of the weight 1."""
    counts_unknown: bool = False
    """Whether unknown words count in a text's length, as they do unless an earlier release fitted it.
    Otherwise a new task would look shorter than those that set the threshold, whose words are all known."""

    @classmethod
    def of(cls, words: np.ndarray, weights: np.ndarray) -> Self:
        unit = float(np.abs(weights).max(initial=1e-9)) / 32_000
        rows = np.zeros(len(words), _WORD_ROW)
        rows["word"] = words
        rows["weights"] = (weights / unit).round()
        return cls(rows=base64.b64encode(rows.tobytes()).decode(), unit=unit, counts_unknown=True)

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        self._unpack()
        return self

    def _unpack(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.rows, validate=True), _WORD_ROW)

    @cached_property
    def table(self) -> np.ndarray:
        """`[BUCKETS, 3]`: each word's two weights, and a 1 if it counts in a text's length."""
        rows = self._unpack()
        table = np.zeros((BUCKETS, 3), np.int16)
        table[:, 2] = self.counts_unknown
        table[rows["word"], :2] = rows["weights"]
        table[rows["word"], 2] = 1
        return table

    def sums(self, words: array) -> np.ndarray:
        return self.table.take(np.frombuffer(words, np.uint16), axis=0).sum(axis=0)

    def outputs(self, sums: np.ndarray) -> tuple[Any, Any]:
        """Return the outputs for failure and for cost, from `[3]` or `[rows, 3]` sums of the `table`."""
        failure, cost, length = sums.T
        scale = self.unit / np.sqrt(np.maximum(1, length))
        return failure * scale, cost * scale


class Combined(BaseModel, frozen=True):
    inputs: tuple[str, ...]
    means: tuple[FiniteFloat, ...]
    scales: tuple[FiniteFloat, ...]
    """1 over each input's standard deviation."""
    failure_logit: tuple[FiniteFloat, ...]
    log_remaining: tuple[FiniteFloat, ...]
    """These two are the weights of the linear models. The last weight of each is its intercept."""
    turn_words: WordModel
    all_words: WordModel
    typical: TypicalEpisode
    history: StoredHistory | None = None
    """The history of the episodes that it was fitted on. An online gate keeps its own instead."""
    ranking: Ranking = "forecast"
    cost_exponent: FiniteFloat = 0.7
    spent_exponent: FiniteFloat = 0.0
    """The priority takes the tokens to come and the tokens spent to these two powers. The defaults are for
    the stored scorers that lack these fields."""
    patience: FiniteFloat = 0.0
    """The priority is lowered by this over the turn's number, where it pays to wait for more evidence."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        unknown = [name for name in self.inputs if name not in CAUSES and OWN_SIGNAL not in name]
        if unknown:
            raise ValueError(f"unknown features {unknown}; upgrade doomcut")
        sizes = {len(self.means), len(self.scales), len(self.failure_logit) - 1, len(self.log_remaining) - 1}
        if sizes != {len(self.inputs)}:
            raise ValueError("the weights do not match the inputs")
        return self

    def remember(self, text: Text, memory: float) -> float:
        """Return the input `MEMORY` after one more turn. It is 0 before the first."""
        failure, _ = self.turn_words.outputs(self.turn_words.sums(text.words))
        return FADE * memory + float(failure)

    def read_turn(
        self, *, turn: int, tokens: int, signals: Mapping[str, float], text: Text, past: Past, memory: float
    ) -> np.ndarray:
        """Return the standardised inputs of one decision. `memory` includes its turn."""
        columns = {**signals, MEMORY: memory}
        columns.update(zip(TEXT_FEATURES, text.features, strict=True))
        return self._standardise(
            columns | history_features(past, self.typical, turn, tokens),
            turn_sums=self.turn_words.sums(text.words),
            episode_sums=self.all_words.sums(text.episode_words[: text.words_so_far]),
        )

    def read_rows(self, rows: Rows, past: np.ndarray | None) -> np.ndarray:
        """Return the standardised `[rows, inputs]` of many decisions."""
        text = rows.text
        turn_sums = text.words.sums(self.turn_words.table)
        failure, _ = self.turn_words.outputs(turn_sums)
        return self._standardise(
            columns_of(rows, past, self.typical) | {MEMORY: memories(failure, text.first_row)},
            turn_sums=turn_sums,
            episode_sums=running_totals(text.new_words.sums(self.all_words.table), text.first_row),
        )

    def predict(self, inputs: np.ndarray, *, turn: Any, tokens: Any) -> Prediction:
        """Apply both linear models to what `read_turn` or `read_rows` returned."""
        _, _, failure, remaining = self._arrays
        return self.prediction(
            failure_logit=inputs @ failure[:-1] + failure[-1],
            log_remaining=inputs @ remaining[:-1] + remaining[-1],
            turn=turn,
            tokens=tokens,
        )

    def prediction(self, failure_logit: Any, log_remaining: Any, *, turn: Any, tokens: Any) -> Prediction:
        log_saving = self.cost_exponent * log_remaining + self.spent_exponent * np.log1p(tokens)
        priority = log_saving - log_expit(-failure_logit)
        # Rounding makes equal episodes tie exactly, whether they are scored alone or among others.
        return Prediction(failure=expit(failure_logit), priority=priority.round(8) - self.patience / turn)

    def explain(self, inputs: np.ndarray, errors: int) -> str:
        """Name the inputs that raised one decision's chance of failure most, as the end of a sentence."""
        effects: dict[str, float] = {}
        for name, value, weight in zip(self.inputs, inputs.tolist(), self.failure_logit, strict=False):
            cause = CAUSES.get(name) or f"the signal {name.removeprefix(OWN_SIGNAL)}"
            effects[cause] = effects.get(cause, 0) + value * weight
        if not errors:
            effects["errors"] = 0  # it would mislead to blame errors where there were none
        first, second = sorted(effects, key=effects.__getitem__, reverse=True)[:2]
        if effects[first] < 0.1:
            return "many tokens are still to come"
        if effects[second] > effects[first] / 3:
            return f"the main signs are {first} and {second}"
        return f"the main sign is {first}"

    def _standardise(
        self, columns: dict[str, Any], *, turn_sums: np.ndarray, episode_sums: np.ndarray
    ) -> np.ndarray:
        wording = self.turn_words.outputs(turn_sums) + self.all_words.outputs(episode_sums)
        columns.update(zip(WORD_FEATURES, wording, strict=True))
        means, scales, _, _ = self._arrays
        return standardised(np.array([columns[name] for name in self.inputs]).T, means, scales)

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.array(each) for each in (self.means, self.scales, self.failure_logit, self.log_remaining)]


def columns_of(rows: Rows, past: np.ndarray | None, typical: TypicalEpisode) -> dict[str, np.ndarray]:
    """Return every input but the wording. `past` holds each row's `Past`, if the scorer may read that."""
    columns = rows.signals | rows.text.features
    if past is not None:
        columns |= history_features(past.T, typical, rows.turn, rows.tokens)
    return columns


def memories(outputs: np.ndarray, first_row: np.ndarray) -> np.ndarray:
    """Return the input `MEMORY` for every row, from each row's `turn_words_failure`."""
    totals = outputs.copy()
    position = np.arange(len(totals)) - first_row
    # Each pass doubles the number of earlier turns that a row has taken in.
    gap = 1
    while gap <= position.max(initial=0):
        totals[gap:] += FADE**gap * totals[:-gap] * (position[gap:] >= gap)
        gap *= 2
    return totals


def simple_counts(*, tokens: Any, turn: Any, errors: Any) -> dict[Ranking, Any]:
    """Return the count that each simple rule reads."""
    return {"token_cap": tokens, "turn_cap": turn, "error_count": errors}


def standardised(inputs: np.ndarray, means: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return ((inputs - means) * scales).clip(-CLIP, CLIP)
