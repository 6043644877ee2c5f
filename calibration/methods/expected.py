"""`expected`: one threshold on the priority, which meets the recall target on average.

A success is lost exactly when its highest priority exceeds the threshold. Conformal prediction takes the
most aggressive threshold with

    lost <= (1 - recall) * successes - recall * D

on the episodes at hand. D is the *design effect*: how many successes count as one independent draw. It is 1
for independent episodes, where the rule is exact, and it grows as the successes of a task fare alike.
"""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, FiniteFloat

from ..priority import Priority
from ..table import NEVER_FLAGGED, ScoreTable

_ROUNDING = 1e-9

FEWEST_TO_EXTRAPOLATE = 4
"""With fewer successes from separate samples, their spread says too little about the next one."""
TAIL_SCALE = 3.0
"""An extrapolation assumes an exponential tail, with a scale of this many standard deviations."""


class ThresholdRule(BaseModel, frozen=True):
    """One threshold on the priority, for every turn."""

    type: Literal["threshold"] = "threshold"
    priority: Priority | None
    """It is None where the scorer gives its own priorities."""
    threshold: FiniteFloat

    def threshold_at(self, turns: ArrayLike) -> float:
        return self.threshold


def successes_required(recall: float, design_effect: float) -> int:
    """Count the fewest successes with which any threshold qualifies."""
    return math.ceil(recall * design_effect / (1 - recall) - _ROUNDING)


class Successes:
    """The highest priority of each success of a table, whose units must be its independent samples."""

    def __init__(self, values: np.ndarray, table: ScoreTable, in_sample: np.ndarray | None = None) -> None:
        """None of the `[episodes, turns]` `values` may come from a model that has seen its own episode.

        Where they are out of fold, `in_sample` holds the values under the model that will be used.
        """
        highest = table.highest_by_success(values)
        order = highest.argsort()
        self._highest = highest[order]
        self._sample = np.unique(table.unit[table.success], return_inverse=True)[1][order]
        self.design_effect = _design_effect(self._highest, self._sample)
        if in_sample is not None:
            # Equal episodes tie under that model, but not across folds. A threshold that fell between their
            # out-of-fold values could lose them all, so it must qualify under both.
            self._highest = np.maximum(self._highest, np.sort(table.highest_by_success(in_sample)))

    def __len__(self) -> int:
        return len(self._highest)

    def threshold(self, recall: float) -> float:
        """Find the lowest threshold that qualifies, or infinity if there are too few successes for any."""
        allowed = math.floor((1 - recall) * len(self) - recall * self.design_effect + _ROUNDING)
        return math.inf if allowed < 0 else float(self._highest[-1 - allowed])

    def extrapolated_threshold(self, recall: float) -> float:
        """Where no threshold qualifies, find one beyond every success, or infinity if they are too few."""
        scored = self._highest > NEVER_FLAGGED
        if len(set(self._sample[scored])) < FEWEST_TO_EXTRAPOLATE:
            return math.inf
        # The next success passes the highest of n independent ones with the chance 1 / (n + 1).
        chance = 1 / (len(self) / self.design_effect + 1)
        scale = TAIL_SCALE * self._highest[scored].std(ddof=1)
        if not scale:  # equal values say nothing about their tail
            return math.inf
        return float(self._highest[-1] + scale * math.log(chance / (1 - recall)))


def _design_effect(ordered: np.ndarray, sample: np.ndarray) -> float:
    """Return Kish's 1 + (m - 1) * r, for sorted values and the number of each one's sample.

    m is the size of the sample that a value is in, as a mean over the values. r is the correlation between
    the ranks of two values of one sample. A large sample thus costs much only if it holds a large share of
    the values, and those are alike.
    """
    sizes = np.bincount(sample)
    pairs = sizes @ (sizes - 1)
    if not pairs:
        return 1.0
    ranks = np.searchsorted(ordered, ordered, "left") + np.searchsorted(ordered, ordered, "right")
    half_squared_gaps = sizes @ np.bincount(sample, ranks**2.0) - (np.bincount(sample, ranks) ** 2).sum()
    other_pairs = len(sample) ** 2 - sizes @ sizes
    other_gaps = len(sample) ** 2 * ranks.var() - half_squared_gaps
    correlation = 1.0  # this is the worst case, for where nothing shows how samples differ
    if other_pairs and other_gaps > 0:
        correlation = max(0.0, 1 - (half_squared_gaps / pairs) / (other_gaps / other_pairs))
    return float(1 + pairs / len(sample) * correlation)
