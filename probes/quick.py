"""A probe for an online gate to stack. It is refitted all through training, so it searches no settings."""

import numpy as np
from sklearn.linear_model import ridge_regression
from threadpoolctl import threadpool_limits

from .fitting import Fitted, folds_of
from .scorer import RoundModels, Scorer
from .types import Rounds

MOST_ROWS = 2048
STEPS = 15


def quick_probe(rounds: Rounds, seed: int = 0) -> Fitted | None:
    """The best layer's ridge regression of failure: one for the first turn, and one for all later turns.

    Its outputs stand where logits would, and its loss is the squared error.
    """
    with threadpool_limits(1):
        fits = [_fit(rounds, layer, folds_of(rounds.task, seed)) for layer in rounds.activations]
    return min(fits, key=lambda fit: fit.loss, default=None)


def _fit(rounds: Rounds, layer: int, fold: np.ndarray) -> Fitted:
    weight = np.ones(len(fold)) if rounds.weight is None else rounds.weight
    states, outputs, models = rounds.activations[layer], np.zeros(len(fold)), []
    for part in filter(len, (np.flatnonzero(rounds.round == 1), np.flatnonzero(rounds.round > 1))):
        used = part[:: -(-len(part) // MOST_ROWS)]
        counts, mean = weight[used] / weight[used].mean(), np.average(states[used], 0, weight[used])
        rate, spread = np.average(rounds.failed[used], weights=counts), states[used].std(axis=0) + 1e-6
        scaled, by_fold = (states[used] - mean) / spread, []
        for index in np.unique(fold[part]):
            # A penalty equal to the width expects the state to explain about half of the variance.
            slopes = ridge_regression(
                *(scaled, rounds.failed[used] - rate, states.shape[1]),
                sample_weight=counts * (fold[used] != index),
                solver="lsqr",
                max_iter=STEPS,
            )
            by_fold.append(model := np.append(slopes / spread, rate - (slopes / spread) @ mean))
            held = part[fold[part] == index]
            outputs[held] = states[held] @ model[:-1] + model[-1]
        models.append(np.mean(by_fold, axis=0).tolist())
    probe = RoundModels(weights=models, regularisation=1 / states.shape[1])
    loss = float(np.average((outputs - rounds.failed) ** 2, weights=weight))
    return Fitted(Scorer(layer=layer, probe=probe), outputs.clip(0, 1), loss, outputs)
