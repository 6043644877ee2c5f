"""`expected`: one threshold on the priority, set by conformal risk control.

A success is lost exactly when its highest priority exceeds the threshold. Take the most aggressive threshold
with  lost <= (1 - recall) * successes - recall * G  on the calibration samples, of at most G episodes each.
Then E[lost] <= (1 - recall) * E[successes] on a new sample.
"""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, FiniteFloat

from ..priority import Priority
from ..table import ScoreTable

_ROUNDING = 1e-9


class ThresholdRule(BaseModel, frozen=True):
    """One threshold on the priority, for every turn."""

    type: Literal["threshold"] = "threshold"
    priority: Priority | None
    """It is None where the scorer gives its own priorities."""
    threshold: FiniteFloat

    def threshold_at(self, turns: ArrayLike) -> float:
        return self.threshold


def successes_required(recall: float, sample_size: int) -> int:
    """Count the fewest calibration successes with which any threshold qualifies."""
    return math.ceil(recall * sample_size / (1 - recall) - _ROUNDING)


def risk_threshold(values: np.ndarray, table: ScoreTable, recall: float, sample_size: int) -> float:
    """Find the lowest qualifying threshold on `[episodes, turns]` values, or infinity if there is none."""
    allowed = math.floor((1 - recall) * table.success.sum() - recall * sample_size + _ROUNDING)
    if allowed < 0:
        return math.inf
    return float(np.sort(table.highest_by_success(values))[-1 - allowed])
