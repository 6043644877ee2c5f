"""The simple rules: stop an episode once a count, such as its tokens or its errors, reaches a limit."""

import math

import numpy as np

from .methods.expected import risk_threshold
from .splits import Split
from .table import ScoreTable


def cap_counts(table: ScoreTable) -> dict[str, np.ndarray]:
    """Give the `[episodes, turns]` counts that the token cap and the turn cap read."""
    turns = np.broadcast_to(table.turn_numbers, table.tokens.shape)
    return {"token_cap": table.tokens.cumsum(axis=1), "turn_cap": turns}


def calibrate_limit(counts: np.ndarray, table: ScoreTable, split: Split, recall: float) -> int | None:
    """Find the lowest limit that keeps the recall, as `expected` would. None means too few successes.

    A count needs no fitting, so the fit part helps to set the limit too.
    """
    known = ~split.test
    threshold = risk_threshold(counts[known], table.take(known), recall, split.sample_size)
    if threshold == math.inf:
        return None
    return int(max(threshold + 1, counts.min()))


def reaches_limit(counts: np.ndarray, limit: int | None) -> np.ndarray:
    return counts >= (math.inf if limit is None else limit)
