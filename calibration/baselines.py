"""The simple rules: stop an episode once a count, such as its tokens or its errors, reaches a limit."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from .methods.expected import Successes
from .splits import Split
from .table import ScoreTable


def cap_counts(table: ScoreTable) -> dict[str, np.ndarray]:
    """Give the `[episodes, turns]` counts that the token cap and the turn cap read."""
    turns = np.broadcast_to(table.turn_numbers, table.tokens.shape)
    return {"token_cap": table.tokens.cumsum(axis=1), "turn_cap": turns}


def calibrate_limit(counts: np.ndarray, table: ScoreTable, split: Split, recall: float) -> int | None:
    """Find the lowest limit that keeps the recall, as `expected` would. None means too few successes."""
    return calibrate_limits(counts, table, split, [recall])[0]


def calibrate_limits(
    counts: np.ndarray, table: ScoreTable, split: Split, recalls: Iterable[float]
) -> list[int | None]:
    known = ~split.test
    successes = Successes(counts[known], replace(table, unit=split.samples_of(table.unit)).take(known))
    thresholds = map(successes.threshold, recalls)
    return [None if each == math.inf else int(max(each + 1, counts.min())) for each in thresholds]


def reaches_limit(counts: np.ndarray, limit: int | None) -> np.ndarray:
    return counts >= (math.inf if limit is None else limit)
