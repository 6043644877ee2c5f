"""Fits the forecasts that a gate needs where rewards give partial credit, and nobody has named a success.

The scorer then learns each episode's credit in place of its success, so 1 less its score is the expected
credit. With rewards of 0 and 1, that mean would fix the variance too. Here it does not: an episode that is
sure to earn a half teaches nothing, while one that will earn 0 or 1 teaches much. So a further linear model,
on the scorer's own inputs, forecasts the variance.
"""

import math
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from ...probes.fit_linear import POISSON, fit_linear
from ...probes.rows import folds_of
from .dataset import Dataset
from .fitting import FittedScorer

VARIANCE_PENALTY = 30.0
"""The L2 penalty, against a loss that counts each episode about once."""


def reward_line(data: Dataset) -> tuple[float, float]:
    """Return the mean rewards at a credit of 0 and of 1. For rewards from 0 to 1, they are just that."""
    credit = np.average(data.credits, weights=data.weights)
    reward = np.average(data.rewards, weights=data.weights)
    (credit_variance, covariance), _ = np.cov(data.credits, data.rewards, aweights=data.weights, bias=True)
    slope = covariance / credit_variance if credit_variance > 1e-12 else 1.0
    return float(reward - slope * credit), float(reward + slope * (1 - credit))


def fit_variance(
    data: Dataset, fitted: FittedScorer, *, forecasts: np.ndarray, seed: int
) -> tuple[tuple[float, ...], np.ndarray]:
    """Return the weights of the variance's logarithm, and the `[episodes, turns]` out-of-fold variances.

    `forecasts` holds the out-of-fold forecasts of the reward, as `[episodes, turns]`.
    """
    combined = fitted.scorer.combined
    assert combined
    rows = data.rows
    if fitted.scorer.layer is not None:
        probe = fitted.probe_tables[fitted.scorer.layer].scores[data.cells]
        rows = replace(rows, signals=rows.signals | {"probe": probe})
    inputs = combined.read_rows(rows, None if data.past is None else data.past[rows.episode])
    squared_errors = (data.rewards[rows.episode] - forecasts[data.cells]) ** 2
    row_weights = data.weights[rows.episode] / np.bincount(rows.episode)[rows.episode]
    scale = float(np.average(squared_errors, weights=row_weights)) + 1e-30
    with threadpool_limits(1):
        fit = fit_linear(
            POISSON,
            np.column_stack([inputs, np.ones(len(inputs))]),
            squared_errors / scale,
            row_weights=row_weights,
            fold=folds_of(data.groups, seed)[rows.episode],
            prior=np.zeros(inputs.shape[1]),
            penalty=VARIANCE_PENALTY,
        )
    fit.weights[-1] += math.log(scale)
    return tuple(fit.weights.tolist()), data.scored(scale * np.exp(fit.out_of_fold)).scores
