"""`certified`: one threshold on the priority, whose recall meets the target with probability 1 - delta.

A sample is a task with its G episodes at most, or under the promise `pool` one episode. For a threshold, let
D = (successes kept - recall * successes) / G in each sample. Its mean is negative exactly when the true
recall is under the target, and `passes` tests that. A more aggressive threshold never does better in the
test, so taking the most aggressive one that passes spends delta only once.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, betaincinv

from ..table import ScoreTable

_STAKES = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.99])
"""Each bet's share of the most that could be staked without risk of ruin."""


def passes(successes: np.ndarray, lost: np.ndarray, recall: float, sample_size: int, delta: float) -> bool:
    """Test `[samples]` counts. If the true recall is under `recall`, the chance to pass is at most delta."""
    if sample_size == 1:
        return bool(successes.any() and bdtr(lost.sum(), successes.sum(), 1 - recall) <= delta)
    # Bet on D in each sample. If its mean is negative, wealth reaches 1 / delta with chance at most delta.
    gains, repeats = np.unique(((1 - recall) * successes - lost) / sample_size, return_counts=True)
    log_wealth = np.log1p(np.outer(_STAKES / recall, gains)) @ repeats
    return bool(np.logaddexp.reduce(log_wealth) >= math.log(len(_STAKES) / delta))


def certified_threshold(
    values: np.ndarray, table: ScoreTable, recall: float, sample_size: int, delta: float
) -> float:
    """Find the lowest threshold on `[episodes, turns]` values that passes, or infinity if none does."""
    highest = table.highest_by_success(values)
    sample = _samples(table, sample_size)
    successes = np.bincount(sample)
    candidates = np.unique(highest)

    def safe(threshold: float) -> bool:
        return passes(successes, np.bincount(sample, highest > threshold), recall, sample_size, delta)

    first = bisect.bisect_left(candidates, True, key=safe)
    return float(candidates[first]) if first < len(candidates) else math.inf


def successes_required(table: ScoreTable, recall: float, sample_size: int, delta: float) -> int:
    """Count the fewest successes, spread over samples as in this table, with which any threshold passes."""
    successes = np.bincount(_samples(table, sample_size))
    pattern = successes[successes > 0] if successes.any() else np.ones(1, dtype=int)

    def enough(samples: int) -> bool:
        return passes(np.resize(pattern, samples), np.zeros(samples), recall, sample_size, delta)

    return int(np.resize(pattern, least(enough)).sum())


def least(enough: Callable[[int], bool]) -> int:
    """Find the count at which a test begins to pass."""
    bound = 1
    while not enough(bound):
        bound *= 2
    return bisect.bisect_left(range(bound), True, key=enough)


@dataclass(frozen=True)
class Certificate:
    """Lower bounds on a frozen cascade's recall, each of which holds with probability 1 - delta."""

    successes: int
    """The successes among the episodes that were used."""
    kept: int
    """How many of those the cascade would not have aborted."""
    sample_size: int
    """G, the most episodes in one independent sample."""
    delta: float
    """The chance that a bound is wrong."""
    clopper_pearson: float
    """The paper's bound. It takes the episodes as independent, which they are only if `sample_size` is 1."""
    lower_bound: float
    """The bound that holds however a task's episodes are correlated."""
    left_out: int = 0
    """Episodes that were not used, since the cascade was fitted or calibrated on their tasks."""


def certificate(flags: np.ndarray, table: ScoreTable, sample_size: int, delta: float) -> Certificate:
    """Bound the recall of these `[episodes, turns]` flags, by the highest recall that `passes`."""
    lost = (flags & table.decisions)[table.success].sum(axis=1) > 0
    kept = int((~lost).sum())
    clopper_pearson = float(betaincinv(kept, len(lost) - kept + 1, delta)) if kept else 0.0
    lower_bound = clopper_pearson
    if sample_size > 1:
        sample = _samples(table, sample_size)
        successes_by_sample = np.bincount(sample)
        lost_by_sample = np.bincount(sample, lost)

        def fails(recall: float) -> bool:
            return not passes(successes_by_sample, lost_by_sample, recall, sample_size, delta)

        recalls = np.arange(1, 10_000) / 10_000
        lower_bound = bisect.bisect_left(recalls, True, key=fails) / 10_000
    return Certificate(
        successes=len(lost),
        kept=kept,
        sample_size=sample_size,
        delta=delta,
        clopper_pearson=clopper_pearson,
        lower_bound=lower_bound,
    )


def _samples(table: ScoreTable, sample_size: int) -> np.ndarray:
    """Number the sample of each success."""
    units = table.unit[table.success]
    return np.arange(len(units)) if sample_size == 1 else np.unique(units, return_inverse=True)[1]
