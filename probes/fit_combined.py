"""Fits the scorer `combined`: two ridge models of the wording, then a logistic and a Poisson model on top."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from .combined import WORD_FEATURES, Combined, Prediction, WordModel, columns_of, standardised
from .features import BUCKETS
from .history import TypicalEpisode
from .rows import FOLDS, Rows, WordSets, running_totals

# These are L2 penalties, against a loss that counts each episode about once.
WORD_PENALTY = 0.4
FAILURE_PENALTY = 15.0
COST_PENALTY = 60.0

WORD_STEPS = 10
"""The steps of conjugate gradients. Stopping early regularises too."""


@dataclass(frozen=True, eq=False)
class Targets:
    """Holds what to learn. Each array has a value for each row that is fitted on."""

    failed: np.ndarray
    remaining: np.ndarray
    """The tokens that came after the turn."""
    weight: np.ndarray
    """How many episodes the row's episode stands for."""
    fold: np.ndarray


def fit_combined(
    rows: Rows, fit: np.ndarray, targets: Targets, *, past: np.ndarray | None, typical: TypicalEpisode
) -> tuple[Combined, Prediction]:
    """Fit on the rows in the mask `fit`, which must not split an episode.

    Returns the scorer, and its out-of-fold predictions for those rows.
    """
    _, starts, lengths = np.unique(rows.episode[fit], return_index=True, return_counts=True)
    first_row = starts.repeat(lengths)
    episode_rows = lengths.repeat(lengths)
    token_scale = max(1, targets.remaining.mean())
    remaining = targets.remaining / token_scale

    word_targets = np.column_stack([targets.failed, np.log(remaining + 0.2)])
    word_weights = targets.weight / episode_rows
    of_turn = _WordMatrix(rows.text.words, fit)
    of_episode = _WordMatrix(rows.text.new_words, fit, spans=(first_row, first_row + episode_rows - 1))
    turn_words, turn_outputs = _fit_words(of_turn, word_targets, word_weights, targets.fold)
    all_words, episode_outputs = _fit_words(of_episode, word_targets, word_weights, targets.fold)

    columns = {name: column[fit] for name, column in columns_of(rows, past, typical).items()}
    columns.update(zip(WORD_FEATURES, np.hstack([turn_outputs, episode_outputs]).T, strict=True))
    matrix = np.column_stack(list(columns.values()))
    means = matrix.mean(axis=0)
    deviations = matrix.std(axis=0)
    scales = 1 / np.where(deviations < 1e-6, np.inf, deviations)
    inputs = np.column_stack([standardised(matrix, means, scales), np.ones(len(matrix))])

    # A long episode has more to teach than a short one, but its rows are far from independent.
    weights = targets.weight / np.sqrt(episode_rows)
    weights *= (1 / episode_rows).sum() / weights.sum()
    failure_weights, failure_logits = _fit_failure(inputs, targets.failed, weights, targets.fold)
    cost_weights, log_remaining = _fit_cost(inputs, remaining, weights, targets.fold)
    cost_weights[-1] += math.log(token_scale)

    scorer = Combined(
        inputs=tuple(columns),
        means=tuple(means.tolist()),
        scales=tuple(scales.tolist()),
        failure_logit=tuple(failure_weights.tolist()),
        log_remaining=tuple(cost_weights.tolist()),
        turn_words=turn_words,
        all_words=all_words,
        typical=typical,
    )
    return scorer, Prediction.of(failure_logits, log_remaining + math.log(token_scale))


class _WordMatrix:
    """A `[rows, words]` matrix that says which words each row holds, with each row scaled to length 1.

    `spans` gives the first and the last row of each row's episode. With it, a row also holds the words of
    the episode's earlier rows. That matrix would be quadratic in the turns, so it is applied as a running
    sum, which no library's ridge regression can do.
    """

    def __init__(
        self, sets: WordSets, fit: np.ndarray, spans: tuple[np.ndarray, np.ndarray] | None = None
    ) -> None:
        counts = np.zeros(BUCKETS, int)
        for rows, block in sets.blocks():
            counts += np.bincount(block.words[fit[rows].repeat(np.diff(block.bounds))], minlength=BUCKETS)
        self.words = np.flatnonzero(counts > 1)  # a word that is seen once teaches nothing
        self._blocks = _presence_blocks(sets, fit, self.words)
        self._spans = spans
        sizes = self._with_earlier_rows(np.concatenate([np.diff(block.indptr) for block in self._blocks]))
        self._scale = 1 / np.sqrt(np.maximum(1, sizes))[:, None]

    def times(self, weights: np.ndarray) -> np.ndarray:
        products = np.concatenate([block @ weights for block in self._blocks])
        return self._scale * self._with_earlier_rows(products)

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        values = values * self._scale
        if self._spans:  # each row takes the sum over itself and its episode's later rows
            totals = values.cumsum(axis=0)
            values = totals[self._spans[1]] - totals + values
        product = np.zeros((len(self.words), values.shape[1]))
        first = 0
        for block in self._blocks:
            rows = len(block.indptr) - 1
            product += block.T @ values[first : first + rows]
            first += rows
        return product

    def _with_earlier_rows(self, values: np.ndarray) -> np.ndarray:
        return running_totals(values, self._spans[0]) if self._spans else values


def _presence_blocks(sets: WordSets, fit: np.ndarray, words: np.ndarray) -> list[sparse.csr_array]:
    """Return the `[rows, words]` matrix of ones for the rows in `fit`, in blocks that share their ones."""
    ones = np.ones(max(len(block.words) for _, block in sets.blocks()))
    blocks = []
    for rows, block in sets.blocks():
        entries = (ones[: len(block.words)], block.words.astype(np.int32), block.bounds.astype(np.int32))
        present = sparse.csr_array(entries, shape=(len(fit[rows]), BUCKETS))[fit[rows]][:, words]
        present.data = ones[: len(present.data)]
        blocks.append(present)
    return blocks


def _fit_words(
    matrix: _WordMatrix, targets: np.ndarray, weight: np.ndarray, fold: np.ndarray
) -> tuple[WordModel, np.ndarray]:
    """Fit a ridge regression of `[rows, 2]` targets. Returns the model and its out-of-fold outputs."""
    # Every fold and both targets are columns of one problem, which conjugate gradients solves at once.
    in_training = fold[:, None] != np.arange(FOLDS)
    row_weights = (in_training * weight[:, None] / weight.max()).repeat(2, axis=1)
    centred = targets - np.average(targets, axis=0, weights=weight)
    residual = matrix.transposed_times(row_weights * np.tile(centred, FOLDS))
    solution = np.zeros_like(residual)
    direction = residual
    size = (residual**2).sum(axis=0)
    for _ in range(WORD_STEPS):
        curved = matrix.transposed_times(row_weights * matrix.times(direction)) + WORD_PENALTY * direction
        step = size / ((direction * curved).sum(axis=0) + 1e-30)
        solution = solution + step * direction
        residual = residual - step * curved
        last_size = size
        size = (residual**2).sum(axis=0)
        direction = residual + size / (last_size + 1e-30) * direction
    out_of_fold = matrix.times(solution).reshape(-1, FOLDS, 2)[np.arange(len(fold)), fold]
    mean_of_folds = solution.reshape(-1, FOLDS, 2).mean(axis=1)
    return WordModel.of(matrix.words, mean_of_folds), out_of_fold


def _fit_failure(
    inputs: np.ndarray, failed: np.ndarray, weight: np.ndarray, fold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logistic model's weights and its out-of-fold logits. The last input is the constant 1."""
    if failed.all() or not failed.any():
        return _constant(inputs, math.log((failed.sum() + 0.5) / ((~failed).sum() + 0.5)))
    model = LogisticRegression(C=1 / FAILURE_PENALTY, solver="newton-cholesky")
    model.fit(inputs[:, :-1], failed, sample_weight=weight)
    weights = np.append(model.coef_, model.intercept_)
    chance = expit(inputs @ weights)
    return weights, _out_of_fold(
        inputs,
        weights,
        fold,
        slope=weight * (chance - failed),
        curvature=weight * chance * (1 - chance),
        penalty=FAILURE_PENALTY,
    )


def _fit_cost(
    inputs: np.ndarray, remaining: np.ndarray, weight: np.ndarray, fold: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Poisson model's weights, and the logarithms of its out-of-fold forecasts."""
    if not remaining.any():
        return _constant(inputs, 0)
    model = PoissonRegressor(alpha=COST_PENALTY / weight.sum(), solver="newton-cholesky")
    model.fit(inputs[:, :-1], remaining, sample_weight=weight)
    weights = np.append(model.coef_, model.intercept_)
    mean = np.exp(inputs @ weights)
    return weights, _out_of_fold(
        inputs,
        weights,
        fold,
        slope=weight * (mean - remaining),
        curvature=weight * mean,
        penalty=COST_PENALTY,
    )


def _constant(inputs: np.ndarray, value: float) -> tuple[np.ndarray, np.ndarray]:
    weights = np.append(np.zeros(inputs.shape[1] - 1), value)
    return weights, inputs @ weights


def _out_of_fold(
    inputs: np.ndarray,
    weights: np.ndarray,
    fold: np.ndarray,
    *,
    slope: np.ndarray,
    curvature: np.ndarray,
    penalty: float,
) -> np.ndarray:
    """Return each row's output under a fit without its fold, from the derivatives of each row's loss.

    One Newton step from the whole fit comes close to fitting again, at a tenth of the cost.
    """
    parts = [fold == index for index in range(FOLDS)]
    hessians = [(inputs[part].T * curvature[part]) @ inputs[part] for part in parts]
    whole = sum(hessians) + np.diag([penalty] * (len(weights) - 1) + [1e-3])
    outputs = np.zeros(len(inputs))
    for part, hessian in zip(parts, hessians, strict=True):
        step = np.linalg.solve(whole - hessian, slope[part] @ inputs[part])
        outputs[part] = inputs[part] @ (weights + step)
    return outputs
