"""## The combined scorer

`combined` forecasts the chance of failure with a logistic model, and the tokens still to come with a Poisson
model. Only a `Gate` or a `Collector` can apply it. Its inputs are:

- **Behaviour:** the features of `behaviour`, and [your own signals](gate.md#sessioncheck).
- **Errors:** the count, share and recent rate of answers that look like an error or a refusal. Those are
  marked `is_error`, or have words such as "error", "invalid" or "unable to" near their start. The patterns
  are English.
- **Repetition:** answers seen before, actions that got the same answer before, and how many of a reply's
  words are new.
- **Length:** the longest and the typical reply.
- **Wording:** two ridge models over hashed words, one for this turn and one for everything so far. They read
  the first 400 and last 200 characters of a message, and at most 4,096 distinct words of an episode. They
  work in any language, and read Chinese and Japanese by the character.
- **The task's history**, described below.
- **A probe**, if there are activations and they lower the cross-validated loss. An online gate always uses
  activations that it is given.

An episode is flagged when `0.7 * log E[tokens to come] - log P(success)` passes the threshold. The 0.7 allows
for the value of waiting: a long episode can still be stopped after the next turn, when more is known.

Three simple rules compete with this forecast: a token cap, a turn cap and an error count. One of them takes
over if it saves more on the fitting episodes, by two standard errors. They do not compete under
[gradual stopping](advantages.md#the-chance-of-going-on), which needs a forecast.
"""

import base64
import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, model_validator
from scipy.special import expit, log_expit

from .features import BEHAVIOUR_CAUSES, OWN_SIGNAL
from .history import HISTORY_FEATURES, Past, StoredHistory, history_features
from .text import BUCKETS, TEXT_FEATURES, Text, TextRows, so_far

WORD_FEATURES = ("turn_words_failure", "turn_words_cost", "all_words_failure", "all_words_cost")
_OWN_INPUTS = (*TEXT_FEATURES, *HISTORY_FEATURES, *WORD_FEATURES)
CAUSES = {
    **BEHAVIOUR_CAUSES,
    **TEXT_FEATURES,
    **dict.fromkeys(HISTORY_FEATURES, "the task's history"),
    **dict.fromkeys(WORD_FEATURES, "its wording"),
    "probe": "its hidden state",
}
CLIP = 2.5
"""Standard deviations."""
COST_EXPONENT = 0.7
"""Under 1, since an episode with far to go can still be stopped after the next turn, when more is known."""

Ranking = Literal["forecast", "token_cap", "turn_cap", "error_count"]
"""What the threshold is set on: the two forecasts, or the count of a simple rule."""
LIMITS: dict[Ranking, str] = {
    "token_cap": "it has reached the token cap",
    "turn_cap": "it has reached the turn cap",
    "error_count": "it has reached the limit on errors",
}

WORD_ROW = np.dtype([("word", "<u2"), ("weights", "<i2", 2)])


@dataclass(frozen=True, eq=False)
class Inputs:
    """One row for each decision."""

    turns: np.ndarray
    tokens: np.ndarray
    """Generated so far."""
    signals: dict[str, np.ndarray]
    """Behaviour features and the caller's own, and `probe`, a probe's logit."""
    text: TextRows
    past: np.ndarray | None
    """`[rows, 5]`: each task's `Past`, where the scorer may use that."""

    def counts(self) -> dict[Ranking, np.ndarray]:
        return {"token_cap": self.tokens, "turn_cap": self.turns, "error_count": self.text.errors}

    def columns(self, typical: tuple[float, float, float]) -> dict[str, np.ndarray]:
        """By name, all but the `WORD_FEATURES`."""
        columns = self.signals | dict(zip(TEXT_FEATURES, self.text.features.T, strict=True))
        if self.past is not None:
            history = history_features(self.past.T, typical, self.turns, self.tokens)
            columns |= zip(HISTORY_FEATURES, history, strict=True)
        return columns


class Forecasts(NamedTuple):
    """Each is `[rows]`."""

    failure: np.ndarray
    remaining: np.ndarray
    priority: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, log_remaining: np.ndarray) -> Self:
        # Rounded, so that equal episodes tie exactly, whatever the size of the batch that they came in.
        priority = (COST_EXPONENT * log_remaining - log_expit(-logits)).round(8)
        return cls(expit(logits), np.exp(log_remaining.clip(max=30)), priority)


class WordWeights(BaseModel, frozen=True):
    """For each known word, its weight for failure and for cost. They are integers, so sums are exact."""

    rows: str
    """`WORD_ROW`s, in base 64."""
    unit: FiniteFloat

    @classmethod
    def of(cls, words: np.ndarray, weights: np.ndarray) -> Self:
        rows, unit = np.zeros(len(words), WORD_ROW), float(np.abs(weights).max(initial=1e-9)) / 32_000
        rows["word"], rows["weights"] = words, (weights / unit).round()
        return cls(rows=base64.b64encode(rows.tobytes()).decode(), unit=unit)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        self._rows()
        return self

    def _rows(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.rows, validate=True), WORD_ROW)

    @cached_property
    def table(self) -> np.ndarray:
        """`[BUCKETS, 3]`; the last column is 1 for a known word."""
        rows, table = self._rows(), np.zeros((BUCKETS, 3), np.int16)
        table[rows["word"], :2], table[rows["word"], 2] = rows["weights"], 1
        return table

    def outputs(self, sums: np.ndarray) -> np.ndarray:
        return self.unit * sums[:, :2] / np.sqrt(np.maximum(1, sums[:, 2:]))

    def output(self, words: array) -> tuple[float, float]:
        failure, cost, known = self.table.take(np.frombuffer(words, np.uint16), axis=0).sum(axis=0).tolist()
        scale = self.unit / math.sqrt(max(1, known))
        return failure * scale, cost * scale


class Combined(BaseModel, frozen=True):
    inputs: tuple[str, ...]
    means: tuple[FiniteFloat, ...]
    scales: tuple[FiniteFloat, ...]
    """1 over each input's standard deviation."""
    failure_logit: tuple[FiniteFloat, ...]
    log_remaining: tuple[FiniteFloat, ...]
    """Two linear models over the `standardised` inputs. The last weight of each is its intercept."""
    turn_words: WordWeights
    all_words: WordWeights
    typical: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    """The mean success, tokens and turns of an episode."""
    history: StoredHistory | None = None
    """Of the episodes that it was fitted on. An online gate keeps its own."""
    ranking: Ranking = "forecast"

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if unknown := [name for name in self.inputs if name not in CAUSES and OWN_SIGNAL not in name]:
            raise ValueError(f"unknown features {unknown}; upgrade doomcut")
        count = len(self.inputs)
        sizes = [len(each) for each in (self.means, self.scales, self.failure_logit, self.log_remaining)]
        if sizes != [count, count, count + 1, count + 1]:
            raise ValueError("the weights do not match the inputs")
        return self

    def forecast(self, inputs: Inputs) -> tuple[Forecasts, np.ndarray]:
        """Also gives `[rows, inputs]`: how far each input moved the log-odds of failure."""
        text, columns = inputs.text, inputs.columns(self.typical)
        turn = self.turn_words.outputs(text.words.sums(self.turn_words.table))
        whole = self.all_words.outputs(so_far(text.added.sums(self.all_words.table), text.first))
        columns |= zip(WORD_FEATURES, (*turn.T, *whole.T), strict=True)
        means, scales, failure, remaining = self._arrays
        matrix = standardised(np.array([columns[name] for name in self.inputs]).T, means, scales)
        found, effects = Forecasts.of(matrix @ failure, matrix @ remaining), (matrix * failure)[:, :-1]
        effects[np.ix_(text.errors == 0, self._of_errors)] = 0  # to have none is no cause to name
        if self.ranking != "forecast":
            found = found._replace(priority=inputs.counts()[self.ranking].astype(float))
        return found, effects

    def step(
        self, turn: int, tokens: int, signals: Mapping[str, float], text: Text, past: Past
    ) -> tuple[float, float, float, np.ndarray]:
        """`forecast` for one decision, in a tenth of the time: the fields of `Forecasts`, and the effects."""
        words = *self.turn_words.output(text.words), *self.all_words.output(text.known[: text.length])
        values = (*text.features, *history_features(past, self.typical, turn, tokens), *words)
        columns = {**signals, **dict(zip(_OWN_INPUTS, values, strict=True))}
        means, scales, failure, remaining = self._arrays
        row = (np.array([columns[name] for name in self.inputs]) - means) * scales
        row = np.minimum(np.maximum(row, -CLIP), CLIP)
        logit, log_remaining = (
            float(row @ failure[:-1] + failure[-1]),
            float(row @ remaining[:-1] + remaining[-1]),
        )
        effects = row * failure[:-1]
        if not text.errors:
            effects[self._of_errors] = 0
        counts = {"token_cap": tokens, "turn_cap": turn, "error_count": text.errors}
        priority = round(COST_EXPONENT * log_remaining - float(log_expit(-logit)), 8)
        return (
            float(expit(logit)),
            math.exp(min(log_remaining, 30)),
            counts.get(self.ranking, priority),
            effects,
        )

    def signs(self, effects: np.ndarray) -> str:
        """From one row's effects: the end of a sentence on why it was flagged."""
        totals: dict[str, float] = {}
        for name, effect in zip(self.inputs, effects.tolist(), strict=True):
            cause = CAUSES.get(name) or f"the signal {name.removeprefix(OWN_SIGNAL)}"
            totals[cause] = totals.get(cause, 0) + effect
        first, second = sorted(totals, key=totals.__getitem__, reverse=True)[:2]
        if totals[first] < 0.1:
            return "many tokens are still to come"
        if totals[second] > totals[first] / 3:
            return f"the main signs are {first} and {second}"
        return f"the main sign is {first}"

    @cached_property
    def _of_errors(self) -> np.ndarray:
        return np.array([CAUSES.get(name) == "errors" for name in self.inputs])

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.array(each) for each in (self.means, self.scales, self.failure_logit, self.log_remaining)]


def standardised(inputs: np.ndarray, means: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """With a column of ones. The clip keeps one odd value from deciding alone."""
    return np.hstack([((inputs - means) * scales).clip(-CLIP, CLIP), np.ones((len(inputs), 1))])
