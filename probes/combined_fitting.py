"""Fit the scorer `combined`: ridge models of the words, and over those a logistic and a Poisson model."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from threadpoolctl import threadpool_limits

from .combined import WORD_FEATURES, Combined, Forecasts, Inputs, WordWeights, standardised
from .fitting import FOLDS
from .text import BUCKETS, Bags, so_far

WORD_PENALTY, FAILURE_PENALTY, COST_PENALTY = 0.4, 15.0, 60.0
"""L2, against a loss that counts each episode about once."""
WORD_STEPS = 10
"""Of conjugate gradients. To stop early regularises too."""


@dataclass(frozen=True, eq=False)
class Targets:
    """Each has a value for each row of the inputs. An episode's rows are all fitted on, or none."""

    fit: np.ndarray
    fold: np.ndarray
    failed: np.ndarray
    remaining: np.ndarray
    weight: np.ndarray


def fit_combined(
    inputs: Inputs, targets: Targets, typical: tuple[float, float, float]
) -> tuple[Combined, Forecasts]:
    """Also gives the forecasts for the rows that were fitted on, out of fold."""
    fit, text = targets.fit, inputs.text
    fold, failed, weight = targets.fold[fit], targets.failed[fit], targets.weight[fit]
    _, first, lengths = np.unique(text.first[fit], return_index=True, return_counts=True)
    first, lengths = first.repeat(lengths), lengths.repeat(lengths)
    scale = max(1, targets.remaining[fit].mean())
    remaining = targets.remaining[fit] / scale

    with threadpool_limits(1):
        wanted = np.column_stack([failed, np.log(remaining + 0.2)]), weight / lengths, fold
        turn_words, turn = _fit_words(text.words, fit, None, *wanted)
        all_words, whole = _fit_words(text.added, fit, (first, first + lengths - 1), *wanted)
        columns = {name: column[fit] for name, column in inputs.columns(typical).items()}
        columns |= zip(WORD_FEATURES, (*turn.T, *whole.T), strict=True)
        matrix = np.column_stack(list(columns.values()))
        means, spread = matrix.mean(axis=0), matrix.std(axis=0)
        scales = 1 / np.where(spread < 1e-6, np.inf, spread)
        scaled = standardised(matrix, means, scales)
        # A long episode has more to teach than a short one, but its rows are far from independent.
        counts = weight / np.sqrt(lengths)
        counts *= (1 / lengths).sum() / counts.sum()
        failure, logits = _fit_failure(scaled, failed, counts, fold)
        cost, log_remaining = _fit_cost(scaled, remaining, counts, fold)

    scorer = Combined(
        inputs=tuple(columns),
        means=tuple(means.tolist()),
        scales=tuple(scales.tolist()),
        failure_logit=tuple(failure.tolist()),
        log_remaining=(*cost[:-1].tolist(), cost[-1] + math.log(scale)),
        turn_words=turn_words,
        all_words=all_words,
        typical=typical,
    )
    return scorer, Forecasts.of(logits, log_remaining + math.log(scale))


def _fit_words(
    bags: Bags,
    fit: np.ndarray,
    spans: tuple[np.ndarray, np.ndarray] | None,
    targets: np.ndarray,
    weight: np.ndarray,
    fold: np.ndarray,
) -> tuple[WordWeights, np.ndarray]:
    """Ridge regression on the words that are present, scaled to length 1: the model, and out-of-fold outputs.

    With `spans`, the first and the last row of each row's episode, a row also holds the words of those
    before it. That matrix would be quadratic in the turns, so it is applied as a running sum.
    """
    ones = np.ones(len(bags.words), np.float32)
    matrix = sparse.csr_array((ones, bags.words, bags.bounds), shape=(len(fit), BUCKETS))[fit]
    known = np.flatnonzero(matrix.sum(axis=0) > 1)
    matrix = matrix[:, known].astype(float)
    sizes = matrix.sum(axis=1)
    norm = 1 / np.sqrt(np.maximum(1, so_far(sizes, spans[0]) if spans else sizes))[:, None]

    def forward(weights: np.ndarray) -> np.ndarray:
        return norm * (so_far(matrix @ weights, spans[0]) if spans else matrix @ weights)

    def backward(errors: np.ndarray) -> np.ndarray:
        errors = errors * norm
        if spans:
            totals = errors.cumsum(axis=0)
            errors = totals[spans[1]] - totals + errors
        return matrix.T @ errors

    # Every fold and both targets are columns of one problem.
    counts = ((fold[:, None] != np.arange(FOLDS)) * weight[:, None] / weight.max()).repeat(2, axis=1)
    residual = backward(counts * np.tile(targets - np.average(targets, 0, weight), FOLDS))
    weights, direction, size = np.zeros_like(residual), residual, (residual**2).sum(axis=0)
    for _ in range(WORD_STEPS):
        curved = backward(counts * forward(direction)) + WORD_PENALTY * direction
        step = size / ((direction * curved).sum(axis=0) + 1e-30)
        weights, residual = weights + step * direction, residual - step * curved
        before, size = size, (residual**2).sum(axis=0)
        direction = residual + size / (before + 1e-30) * direction
    outputs = forward(weights).reshape(-1, FOLDS, 2)[np.arange(len(fold)), fold]
    return WordWeights.of(known, weights.reshape(-1, FOLDS, 2).mean(axis=1)), outputs


def _fit_failure(
    scaled: np.ndarray, failed: np.ndarray, counts: np.ndarray, fold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if failed.all() or not failed.any():
        return _constant(scaled, math.log((failed.sum() + 0.5) / ((~failed).sum() + 0.5)))
    model = LogisticRegression(C=1 / FAILURE_PENALTY, solver="newton-cholesky")
    model.fit(scaled[:, :-1], failed, counts)
    weights = np.append(model.coef_, model.intercept_)
    chance = expit(scaled @ weights)
    slopes = counts * (chance - failed), counts * chance * (1 - chance)
    return weights, _out_of_fold(scaled, weights, *slopes, fold, FAILURE_PENALTY)


def _fit_cost(
    scaled: np.ndarray, remaining: np.ndarray, counts: np.ndarray, fold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if not remaining.any():
        return _constant(scaled, 0)
    model = PoissonRegressor(alpha=COST_PENALTY / counts.sum(), solver="newton-cholesky")
    model.fit(scaled[:, :-1], remaining, counts)
    weights = np.append(model.coef_, model.intercept_)
    mean = np.exp(scaled @ weights)
    slopes = counts * (mean - remaining), counts * mean
    return weights, _out_of_fold(scaled, weights, *slopes, fold, COST_PENALTY)


def _constant(scaled: np.ndarray, value: float) -> tuple[np.ndarray, np.ndarray]:
    return np.append(np.zeros(scaled.shape[1] - 1), value), np.full(len(scaled), float(value))


def _out_of_fold(
    scaled: np.ndarray,
    weights: np.ndarray,
    slope: np.ndarray,
    curvature: np.ndarray,
    fold: np.ndarray,
    penalty: float,
) -> np.ndarray:
    """One Newton step from the whole fit comes close to the fit without a fold, at a tenth of the cost."""
    parts = [fold == index for index in range(FOLDS)]
    hessians = [(scaled[part].T * curvature[part]) @ scaled[part] for part in parts]
    whole = sum(hessians) + np.diag([penalty] * (len(weights) - 1) + [1e-3])
    outputs = np.zeros(len(scaled))
    for part, hessian in zip(parts, hessians, strict=True):
        step = np.linalg.solve(whole - hessian, slope[part] @ scaled[part])
        outputs[part] = scaled[part] @ (weights + step)
    return outputs
