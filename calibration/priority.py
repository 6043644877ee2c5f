"""How much an abort would gain for what it risks: g = log E[tokens to come] - log P(success)."""

from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, model_validator
from scipy.special import log_expit

from .table import ScoreTable

Feature = Literal["score", "highest_score", "mean_score", "round", "log_round", "log_tokens"]
FEATURES: tuple[Feature, ...] = ("score", "highest_score", "mean_score", "round", "log_round", "log_tokens")


class Priority(BaseModel, frozen=True):
    """Two linear models over the named features; the last weight of each is its intercept."""

    features: tuple[Feature, ...]
    success_logit: tuple[FiniteFloat, ...]
    log_remaining: tuple[FiniteFloat, ...]

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if not len(self.success_logit) == len(self.log_remaining) == len(self.features) + 1:
            raise ValueError("the priority's weights do not match its features")
        return self

    def __call__(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """g for `[episodes, rounds]` inputs. A round's value reads no later round; NaN where its score is."""
        columns = _features(scores, tokens)

        def linear(weights: tuple[float, ...]) -> np.ndarray:
            terms = (weight * columns[name] for name, weight in zip(self.features, weights, strict=False))
            return sum(terms, np.full(scores.shape, weights[-1]))

        return linear(self.log_remaining) - log_expit(linear(self.success_logit))


def fit_priority(table: ScoreTable) -> Priority:
    # Imported here, so that applying a cascade does not pay for scikit-learn's start-up.
    from sklearn.linear_model import LogisticRegression, PoissonRegressor
    from sklearn.preprocessing import StandardScaler

    decisions, columns = table.decisions, _features(table.scores, table.tokens)
    inputs = np.column_stack([columns[name][decisions] for name in FEATURES])
    success, remaining = table.success[decisions.nonzero()[0]], table.remaining[decisions]
    if success.all() or not success.any() or not remaining.any():
        # With nothing to learn from, the score itself is the priority. The guarantee holds for any.
        return Priority(features=("score",), success_logit=(-1, 0), log_remaining=(0, 0))

    scaler = StandardScaler().fit(inputs)
    scaled = scaler.transform(inputs)

    def unscaled(weights: np.ndarray, intercept: np.ndarray) -> tuple[float, ...]:
        weights = np.ravel(weights) / scaler.scale_
        return (*weights.tolist(), float(np.ravel(intercept)[0] - weights @ np.asarray(scaler.mean_)))

    outcome = LogisticRegression(max_iter=1000).fit(scaled, success)
    length = PoissonRegressor(alpha=1 / len(inputs), max_iter=1000).fit(scaled, remaining / remaining.mean())
    return Priority(
        features=FEATURES,
        success_logit=unscaled(outcome.coef_, np.asarray(outcome.intercept_)),
        log_remaining=unscaled(length.coef_, length.intercept_ + np.log(remaining.mean())),
    )


def _features(scores: np.ndarray, tokens: np.ndarray) -> dict[Feature, np.ndarray]:
    """Rounds without a score are left out of the history."""
    rounds = np.broadcast_to(np.arange(1.0, scores.shape[1] + 1), scores.shape)
    return {
        "score": scores,
        "highest_score": np.fmax.accumulate(scores, axis=1),
        "mean_score": np.nancumsum(scores, axis=1) / np.maximum(1, np.cumsum(~np.isnan(scores), axis=1)),
        "round": rounds,
        "log_round": np.log(rounds),
        "log_tokens": np.log1p(tokens.cumsum(axis=1)),
    }
