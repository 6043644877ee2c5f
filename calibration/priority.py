"""How much an abort would gain for what it risks: g = log E[tokens to come] - log P(success).

Scores enter by their rank among the fitting scores, as a normal deviate. Their scale then makes no
difference, be they probabilities, logits or losses.
"""

from functools import lru_cache
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, model_validator
from scipy.special import log_expit, ndtri

from .table import ScoreTable
from .types import Cost

Feature = Literal[
    "score",
    "rank",
    "rank_squared",
    "mean_rank",
    "highest_rank",
    "first_rank",
    "is_first",
    "log_round",
    "log_tokens",
]
FEATURES: tuple[Feature, ...] = (
    "rank",
    "rank_squared",
    "mean_rank",
    "highest_rank",
    "first_rank",
    "is_first",
    "log_round",
    "log_tokens",
)
KNOTS = 100

NO_TREND = (0.0, 0.0, -np.inf, 0.0)
"""All that later rounds need of the earlier scores: their ranks' sum, count, highest and first."""

Knots = tuple[tuple[FiniteFloat, FiniteFloat], ...]


class Priority(BaseModel, frozen=True):
    """Two linear models over the named features; the last weight of each is its intercept."""

    features: tuple[Feature, ...]
    success_logit: tuple[FiniteFloat, ...]
    log_remaining: tuple[FiniteFloat, ...]
    knots: Knots = ((0, 0), (1, 1))
    """Pairs of a score and its rank, in rising order."""

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if not len(self.success_logit) == len(self.log_remaining) == len(self.features) + 1:
            raise ValueError("the priority's weights do not match its features")
        if not self.knots or sorted(self.knots) != list(self.knots):
            raise ValueError("the priority's knots are missing or out of order")
        return self

    def __call__(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """g for `[episodes, rounds]` inputs. A round's value reads no later round; NaN where its score is."""
        return self._values(_features(scores, tokens, self.knots)[0])[0]

    def step(
        self, scores: np.ndarray, rounds: np.ndarray, tokens: np.ndarray, trends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One round at a time: g, the tokens to come, and the new `[episodes, 4]` trends.

        The other arrays are `[episodes]`, and `tokens` are all those so far.
        """
        columns, trends = _features(scores[:, None], tokens[:, None], self.knots, rounds[:, None], trends)
        priority, log_remaining = self._values(columns)
        return priority[:, 0], np.exp(log_remaining[:, 0]), trends

    def _values(self, columns: dict[Feature, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        def linear(weights: tuple[float, ...]) -> np.ndarray:
            terms = (weight * columns[name] for name, weight in zip(self.features, weights, strict=False))
            return sum(terms, np.where(np.isnan(columns["score"]), np.nan, weights[-1]))

        log_remaining = linear(self.log_remaining)
        return log_remaining - log_expit(linear(self.success_logit)), log_remaining


TOKEN_CAP = Priority(features=("log_tokens",), success_logit=(0, 0), log_remaining=(1, 0))
"""It rises with the tokens so far, and reads nothing else."""


def fit_priority(table: ScoreTable, cost: Cost = "generated", weights: np.ndarray | None = None) -> Priority:
    """`weights` say how many episodes each stands for, where aborts hid some outcomes."""
    # Imported here, so that applying a cascade does not pay for scikit-learn's start-up.
    from sklearn.linear_model import LogisticRegression, PoissonRegressor
    from sklearn.preprocessing import StandardScaler

    decisions = table.decisions & ~np.isnan(table.scores)
    success, remaining = table.success[decisions.nonzero()[0]], table.cost_after(cost)[decisions]
    if success.all() or not success.any() or not remaining.any():
        # With nothing to learn from, the score itself is the priority. The guarantee holds for any.
        return Priority(features=("score",), success_logit=(-1, 0), log_remaining=(0, 0))

    knots = _knots(table.scores[decisions])
    columns, _ = _features(table.scores, table.tokens, knots)
    scaler = StandardScaler()
    scaled = scaler.fit_transform(
        np.column_stack([np.broadcast_to(columns[name], decisions.shape)[decisions] for name in FEATURES])
    )

    def unscaled(weights: np.ndarray, intercept: np.ndarray) -> tuple[float, ...]:
        weights = np.ravel(weights) / scaler.scale_
        return (*weights.tolist(), float(np.ravel(intercept)[0] - weights @ np.asarray(scaler.mean_)))

    counts = None if weights is None else weights[decisions.nonzero()[0]]
    outcome = LogisticRegression(solver="newton-cholesky").fit(scaled, success, counts)
    length = PoissonRegressor(alpha=1 / len(scaled), solver="newton-cholesky")
    length.fit(scaled, remaining / remaining.mean(), counts)
    return Priority(
        features=FEATURES,
        success_logit=unscaled(outcome.coef_, np.asarray(outcome.intercept_)),
        log_remaining=unscaled(length.coef_, length.intercept_ + np.log(remaining.mean())),
        knots=knots,
    )


def _knots(scores: np.ndarray) -> Knots:
    """Equal scores share their middle rank."""
    shares = (np.arange(KNOTS) + 0.5) / KNOTS
    values, knot = np.unique(np.quantile(scores, shares), return_inverse=True)
    ranks = ndtri(np.bincount(knot, shares) / np.bincount(knot))
    return tuple(zip(values.tolist(), ranks.tolist(), strict=True))


def _features(
    scores: np.ndarray,
    tokens: np.ndarray,
    knots: Knots,
    rounds: np.ndarray | None = None,
    trends: np.ndarray | None = None,
) -> tuple[dict[Feature, np.ndarray], np.ndarray]:
    """Also gives the trends after the last round. Rounds without a score are left out of the history."""
    ranks = np.interp(scores, *_columns(knots))
    rounds = np.arange(1, scores.shape[1] + 1)[None] if rounds is None else rounds
    total, count, highest, first = (np.array([NO_TREND]) if trends is None else trends).T[:, :, None]
    scored = ~np.isnan(scores)
    known = np.where(scored, ranks, 0)
    total, count = total + known.cumsum(axis=1), count + scored.cumsum(axis=1)
    highest = np.fmax(highest, np.fmax.accumulate(ranks, axis=1))
    first = np.where(rounds[:, :1] == 1, known[:, :1], first)
    columns: dict[Feature, np.ndarray] = {
        "score": scores,
        "rank": ranks,
        "rank_squared": ranks**2,
        "mean_rank": total / np.maximum(1, count),
        "highest_rank": np.where(scored, highest, np.nan),
        "first_rank": first,
        "is_first": rounds == 1,
        "log_round": np.log(rounds),
        "log_tokens": np.log1p(tokens.cumsum(axis=1)),
    }
    return columns, np.column_stack([each[:, -1] for each in (total, count, highest, first)])


_columns = lru_cache(maxsize=8)(np.transpose)
