"""The priority weighs what an abort would gain against its risk: log E[tokens to come] - log P(success).

Scores enter by their rank among the fitting scores, as a normal deviate. Their scale then makes no
difference, be they probabilities, logits or losses.
"""

from typing import Literal, Self, get_args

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
FEATURES: tuple[Feature, ...] = get_args(Feature)[1:]
"""A fitted priority reads every feature but the raw score."""
KNOTS = 100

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
        """Give the priorities of `[episodes, turns]` inputs. None reads a later turn, and NaN stays NaN."""
        columns = _features(scores, tokens, self.knots)

        def linear(weights: tuple[float, ...]) -> np.ndarray:
            total = np.where(np.isnan(scores), np.nan, weights[-1])
            for name, weight in zip(self.features, weights[:-1], strict=True):
                total += weight * columns[name]
            return total

        return linear(self.log_remaining) - log_expit(linear(self.success_logit))


TOKEN_CAP = Priority(features=("log_tokens",), success_logit=(0, 0), log_remaining=(1, 0))
"""It reads only the tokens so far. A stored cascade of format 3 may have it."""


def fit_priority(table: ScoreTable, cost: Cost = "generated") -> Priority:
    # Imported here, so that applying a cascade does not pay for scikit-learn's start-up.
    from sklearn.linear_model import LogisticRegression, PoissonRegressor
    from sklearn.preprocessing import StandardScaler

    decisions = table.decisions & ~np.isnan(table.scores)
    success = table.success[decisions.nonzero()[0]]
    remaining = table.cost_after(cost)[decisions]
    if success.all() or not success.any() or not remaining.any():
        # With nothing to learn from, the score itself is the priority. The guarantee holds for any.
        return Priority(features=("score",), success_logit=(-1, 0), log_remaining=(0, 0))

    knots = _knots(table.scores[decisions])
    columns = _features(table.scores, table.tokens, knots)
    scaler = StandardScaler()
    scaled = scaler.fit_transform(
        np.column_stack([np.broadcast_to(columns[name], decisions.shape)[decisions] for name in FEATURES])
    )

    def unscaled(weights: np.ndarray, intercept: np.ndarray) -> tuple[float, ...]:
        """Fold the scaler into a model's weights."""
        weights = np.ravel(weights) / scaler.scale_
        return (*weights.tolist(), float(np.ravel(intercept)[0] - weights @ np.asarray(scaler.mean_)))

    outcome = LogisticRegression(solver="newton-cholesky").fit(scaled, success)
    length = PoissonRegressor(alpha=1 / len(scaled), solver="newton-cholesky")
    length.fit(scaled, remaining / remaining.mean())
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


def _features(scores: np.ndarray, tokens: np.ndarray, knots: Knots) -> dict[Feature, np.ndarray]:
    """Give arrays that broadcast to `[episodes, turns]`. Unscored turns add nothing to the history."""
    knot_scores, knot_ranks = zip(*knots, strict=True)
    ranks = np.interp(scores, knot_scores, knot_ranks)
    turns = np.arange(1, scores.shape[1] + 1)
    scored = ~np.isnan(scores)
    known = np.where(scored, ranks, 0)
    return {
        "score": scores,
        "rank": ranks,
        "rank_squared": ranks**2,
        "mean_rank": known.cumsum(axis=1) / np.maximum(1, scored.cumsum(axis=1)),
        "highest_rank": np.where(scored, np.fmax.accumulate(ranks, axis=1), np.nan),
        "first_rank": known[:, :1],
        "is_first": turns == 1,
        "log_round": np.log(turns),
        "log_tokens": np.log1p(tokens.cumsum(axis=1)),
    }
