"""Fits `stack`, the scorer of Ruan et al. (arXiv 2607.06503), which is doomcut's published baseline.

Each turn has a probe of the hidden state, and a second model over the probe's logit and four counts. Both
are logistic regressions with C = 1.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from .rows import Rows, folds_of
from .scorer import Scorer, TurnModels, as_count

FEATURES = ("logprob", "reply_tokens", "context_tokens", "errors")
MODELS = 7
"""Each of the first six turns has a model of its own, and all later turns share one."""


def fit_stack(
    rows: Rows, fit: np.ndarray, *, failed: np.ndarray, tasks: np.ndarray, layer: int, seed: int
) -> tuple[Scorer, np.ndarray]:
    """Fit on the rows in the mask `fit`. Returns the scorer, and a score for every row.

    The scores of the rows that were fitted on are cross-fitted by task, with the probe's folds inside those.
    """
    features = tuple(name for name in FEATURES if name in rows.signals)
    counts = [as_count(name, rows.signals[name]) for name in features]
    states = rows.activations[layer]
    model = np.minimum(rows.turn, MODELS) - 1

    def train(inputs: np.ndarray, mask: np.ndarray) -> TurnModels:
        parts = [mask & (model == index) for index in range(model[fit].max() + 1)]
        return TurnModels(weights=[_logistic(inputs[part], failed[part]) for part in parts])

    def cross_fit(mask: np.ndarray, logits_after_training: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        logits = np.zeros(len(mask))
        fold = np.full(len(mask), -1)
        fold[mask] = folds_of(tasks[mask], seed)
        for index in np.unique(fold[mask]):
            held_out = fold == index
            logits[held_out] = logits_after_training(mask & ~held_out)[held_out]
        return logits

    def train_both(mask: np.ndarray) -> tuple[TurnModels, TurnModels]:
        probe_logits = cross_fit(mask, lambda part: train(states, part).outputs(rows.turn, states))
        return train(states, mask), train(np.column_stack([*counts, probe_logits]), mask)

    def stacked_logits(mask: np.ndarray) -> np.ndarray:
        probe, head = train_both(mask)
        return head.outputs(rows.turn, np.column_stack([*counts, probe.outputs(rows.turn, states)]))

    probe, head = train_both(fit)
    scorer = Scorer(layer=layer, probe=probe, features=features, head=head, stack=True)
    scores = scorer.score(rows.turn, rows.signals, states)
    scores[fit] = expit(cross_fit(fit, stacked_logits)[fit])
    return scorer, scores


def _logistic(inputs: np.ndarray, failed: np.ndarray) -> list[float]:
    """Fit on standardised inputs, and return weights for the raw inputs, with the intercept last."""
    if failed.all() or not failed.any():
        return [0.0] * inputs.shape[1] + [math.log((failed.sum() + 0.5) / ((~failed).sum() + 0.5))]
    scaler = StandardScaler()
    scaled = scaler.fit_transform(inputs.astype(np.float64))
    regression = LogisticRegression(C=1.0, max_iter=2000).fit(scaled, failed)
    weights = regression.coef_[0] / scaler.scale_
    intercept = np.ravel(regression.intercept_)[0] - weights @ scaler.mean_
    return [*weights.tolist(), float(intercept)]
