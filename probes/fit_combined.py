"""Fits the scorer `combined`: two ridge models of the wording, then a logistic and a Poisson model on top."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .combined import (
    MEMORY,
    WORD_FEATURES,
    Combined,
    Prediction,
    WordModel,
    columns_of,
    memories,
    standardised,
)
from .features import BUCKETS, OWN_SIGNAL
from .fit_linear import LOGISTIC, POISSON, fit_linear
from .history import TypicalEpisode
from .prior import Prior
from .rows import FOLDS, Rows, WordSets, running_totals

# These are L2 penalties, against a loss that counts each episode about once. The last two pull toward the
# prior, which a job's own episodes therefore outweigh once there are a few hundred.
WORD_PENALTY = 0.4
FAILURE_PENALTY = 60.0
COST_PENALTY = 100.0

OWN_INPUT_PENALTY = 15.0
"""The lighter penalty on failure's weight for an input that the prior's logs lack, such as a probe."""

SPENT_EXPONENT = 0.25
"""This makes a forecast that knows little lean toward a token cap."""

WORD_STEPS = 10
"""The steps of conjugate gradients. Stopping early regularises too."""


@dataclass(frozen=True, eq=False)
class Targets:
    """Holds what to learn. Each array has a value for each row that is fitted on."""

    failed: np.ndarray
    """1 for a failure and 0 for a success, or in between for partial credit."""
    remaining: np.ndarray
    """The tokens that came after the turn."""
    weight: np.ndarray
    """How many episodes the row's episode stands for."""
    fold: np.ndarray


def fit_combined(
    rows: Rows,
    fit: np.ndarray,
    targets: Targets,
    *,
    past: np.ndarray | None,
    typical: TypicalEpisode,
    prior: Prior,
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
    columns[MEMORY] = memories(columns["turn_words_failure"], first_row)
    matrix = np.column_stack(list(columns.values()))
    means = matrix.mean(axis=0)
    deviations = matrix.std(axis=0)
    scales = 1 / np.where(deviations < 1e-6, np.inf, deviations)
    inputs = np.column_stack([standardised(matrix, means, scales), np.ones(len(matrix))])

    # A long episode has more to teach than a short one, but its rows are far from independent.
    weights = targets.weight / np.sqrt(episode_rows)
    weights *= (1 / episode_rows).sum() / weights.sum()
    failure = fit_linear(
        LOGISTIC,
        inputs,
        targets.failed,
        row_weights=weights,
        fold=targets.fold,
        prior=np.array([prior.failure_logit.get(name, 0.0) for name in columns]),
        penalty=np.array([OWN_INPUT_PENALTY if _is_own(name) else FAILURE_PENALTY for name in columns]),
    )
    cost = fit_linear(
        POISSON,
        inputs,
        remaining,
        row_weights=weights,
        fold=targets.fold,
        prior=np.array([prior.log_remaining.get(name, 0.0) for name in columns]),
        penalty=COST_PENALTY,
    )
    cost.weights[-1] += math.log(token_scale)

    scorer = Combined(
        inputs=tuple(columns),
        means=tuple(means.tolist()),
        scales=tuple(scales.tolist()),
        failure_logit=tuple(failure.weights.tolist()),
        log_remaining=tuple(cost.weights.tolist()),
        turn_words=turn_words,
        all_words=all_words,
        typical=typical,
        cost_exponent=1,
        spent_exponent=SPENT_EXPONENT,
    )
    log_remaining = cost.out_of_fold + math.log(token_scale)
    return scorer, scorer.prediction(
        failure.out_of_fold, log_remaining, turn=rows.turn[fit], tokens=rows.tokens[fit]
    )


def _is_own(name: str) -> bool:
    return name.startswith(OWN_SIGNAL) or name.endswith("logprob") or name == "probe"


class _WordMatrix:
    """A `[rows, words]` matrix of 1 for each word that a row holds, over the root of its count of words.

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
        sizes = self._with_earlier_rows(np.diff(sets.bounds)[fit])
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
    # Each fold is centred on its own mean. Otherwise common words would learn how many successes it left out,
    # and its outputs would run against the outcomes.
    tiled = np.tile(targets, FOLDS)
    centred = tiled - (row_weights * tiled).sum(axis=0) / (row_weights.sum(axis=0) + 1e-30)
    residual = matrix.transposed_times(row_weights * centred)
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
