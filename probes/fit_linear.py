"""Fits a logistic or a Poisson regression that shrinks toward given weights, which scikit-learn cannot."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from .rows import FOLDS

INTERCEPT_PENALTY = 0.25
"""This is just enough to keep the intercept finite where every episode has the same outcome."""


class Family(NamedTuple):
    """Three functions of a model's output. A row's loss is `partition(output) - target * output`."""

    partition: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray], np.ndarray]
    variance: Callable[[np.ndarray], np.ndarray]


LOGISTIC = Family(
    partition=lambda output: np.logaddexp(0, output),
    mean=expit,
    variance=lambda output: expit(output) * expit(-output),
)
POISSON = Family(partition=np.exp, mean=np.exp, variance=np.exp)


class LinearFit(NamedTuple):
    weights: np.ndarray
    out_of_fold: np.ndarray
    """Each row's output under a fit without its fold."""


def fit_linear(
    family: Family,
    inputs: np.ndarray,
    targets: np.ndarray,
    *,
    row_weights: np.ndarray,
    fold: np.ndarray,
    prior: np.ndarray,
    penalty: float | np.ndarray,
) -> LinearFit:
    """The last of the `[rows, inputs]` is the constant 1. `penalty` pulls the other weights to `prior`."""
    centre = np.append(prior, 0)
    penalties = np.append(np.full(len(prior), penalty), INTERCEPT_PENALTY)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        outputs = inputs @ weights
        pull = penalties * (weights - centre)
        value = row_weights @ (family.partition(outputs) - targets * outputs) + pull @ (weights - centre) / 2
        return float(value), (row_weights * (family.mean(outputs) - targets)) @ inputs + pull

    def hessian(weights: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        part = inputs[rows]
        return (part.T * (row_weights[rows] * family.variance(part @ weights))) @ part

    weights = minimize(
        loss,
        centre,
        method="trust-exact",
        jac=True,
        hess=lambda weights: hessian(weights) + np.diag(penalties),
        tol=1e-4 * row_weights.sum(),
    ).x

    # One Newton step from the whole fit comes close to fitting again without a fold, at a fifth of the cost.
    outputs = inputs @ weights
    slopes = row_weights * (family.mean(outputs) - targets)
    parts = [fold == index for index in range(FOLDS)]
    hessians = [hessian(weights, part) for part in parts]
    whole = sum(hessians) + np.diag(penalties)
    for part, own in zip(parts, hessians, strict=True):
        step = np.linalg.solve(whole - own, slopes[part] @ inputs[part])
        # The step may not move the mean output. That would only tell how many successes the fold holds, and
        # would shift its rows against the other folds, which share one threshold.
        step[-1] -= whole[-1] @ step / whole[-1, -1]
        outputs[part] += inputs[part] @ step
    return LinearFit(weights, outputs)
