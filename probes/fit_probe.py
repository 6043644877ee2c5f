"""Fits a probe: a ridge regression of failure on one layer's hidden state, as an input of `combined`."""

import math
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import ridge_regression

from .scorer import TurnModels

# An online gate fits probes all through training, so these bound the time, and no setting is searched.
MOST_ROWS = 2048
SOLVER_STEPS = 15


@dataclass(frozen=True, eq=False)
class FittedProbe:
    models: TurnModels
    out_of_fold: np.ndarray
    """Each row's output, from models that never saw the row's fold."""
    loss: float
    """The mean squared error of those outputs."""


def fit_probe(
    states: np.ndarray, *, turn: np.ndarray, failed: np.ndarray, weight: np.ndarray, fold: np.ndarray
) -> FittedProbe:
    """Fit one model on the `[rows, width]` states of first turns, and one on those of all later turns."""
    outputs = np.zeros(len(states))
    models = []
    for rows in (np.flatnonzero(turn == 1), np.flatnonzero(turn > 1)):
        if not len(rows):
            continue
        used = rows[:: math.ceil(len(rows) / MOST_ROWS)]
        sample_weight = weight[used] / weight[used].mean()
        failure_rate = np.average(failed[used], weights=sample_weight)
        mean = np.average(states[used], axis=0, weights=weight[used])
        deviation = states[used].std(axis=0) + 1e-6
        scaled = (states[used] - mean) / deviation
        by_fold = []
        for index in np.unique(fold[rows]):
            training_weight = sample_weight * (fold[used] != index)
            slopes = _ridge(scaled, failed[used] - failure_rate, training_weight) / deviation
            intercept = failure_rate - slopes @ mean
            held_out = rows[fold[rows] == index]
            outputs[held_out] = states[held_out] @ slopes + intercept
            by_fold.append(np.append(slopes, intercept))
        models.append(np.mean(by_fold, axis=0).tolist())
    loss = float(np.average((outputs - failed) ** 2, weights=weight))
    return FittedProbe(models=TurnModels(weights=models), out_of_fold=outputs, loss=loss)


def _ridge(inputs: np.ndarray, targets: np.ndarray, weight: np.ndarray) -> np.ndarray:
    width = inputs.shape[1]
    if not weight.any():  # all the rows are in the fold that is held out
        return np.zeros(width)
    # A penalty equal to the width expects the hidden state to explain about half of the variance.
    slopes = ridge_regression(
        inputs, targets, width, sample_weight=weight, solver="lsqr", max_iter=SOLVER_STEPS
    )
    return np.asarray(slopes)
