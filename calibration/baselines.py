"""Simple stops, calibrated to the same recall by the same rule as `expected`."""

import math

import numpy as np

from .methods.expected import risk_threshold
from .replay import Replay, replay
from .splits import Split
from .table import ScoreTable


def counter_stop(
    counts: np.ndarray, table: ScoreTable, split: Split, recall: float
) -> tuple[int | None, Replay]:
    """Stop once an `[episodes, rounds]` count reaches a limit: the limit, if any, and its held-out result."""
    threshold = count_threshold(counts, table, split, recall)
    return limit_of(threshold, counts), replay(counts[split.test] > threshold, table.take(split.test))


def limit_of(threshold: float, counts: np.ndarray) -> int | None:
    """The least count that stops an episode."""
    return None if threshold == math.inf else int(max(threshold + 1, counts.min()))


def count_threshold(counts: np.ndarray, table: ScoreTable, split: Split, recall: float) -> float:
    """A count needs no fitting, so its threshold is set on the fit part and the calibration part together."""
    known = ~split.test
    return risk_threshold(counts[known], table.take(known), recall, split.sample_size)


def round_numbers(table: ScoreTable) -> np.ndarray:
    """The count that a turn cap reads, where every round is a turn."""
    return np.indices(table.tokens.shape)[1] + 1
