"""`paper`: the method of Ruan et al., "Doomed from the Start" (arXiv 2607.06503).

Each of the first six turns has a gate, whose Clopper-Pearson threshold comes from a recall budget of its own.
A search takes the budgets that save most at a validation recall of the target plus a margin. That margin is
not a guarantee.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, FiniteFloat
from scipy.special import betaincinv

from ..table import ScoreTable
from ..types import Cost

GATES = 6
BUDGETS = (0.85, 0.90, 0.95, 0.98, 0.99, 1.0)
ALPHA = 0.05
MARGIN = 0.02

SUCCESSES_REQUIRED = math.ceil(math.log(ALPHA) / math.log(BUDGETS[0]))
"""With fewer successes at a gate, not even the loosest budget can be shown to hold."""

Search = Literal["any", "single_gate", "uniform"]
"""The vectors of budgets to try: all, those with one gate, or those with one budget for all gates."""


class RoundRule(BaseModel, frozen=True):
    """A threshold on the raw score for each of the first turns."""

    type: Literal["rounds"] = "rounds"
    thresholds: tuple[FiniteFloat | None, ...]
    """A turn's threshold is None where its gate is off."""

    def threshold_at(self, turns: ArrayLike) -> np.ndarray:
        """Give each turn's threshold, which is infinite where its gate is off and after the last gate."""
        limits = [math.inf if limit is None else limit for limit in self.thresholds]
        limits.append(math.inf)
        return np.take(limits, np.subtract(turns, 1), mode="clip")


def gate_thresholds(table: ScoreTable, index: int, budgets: Sequence[float] = BUDGETS) -> np.ndarray:
    """Find, for each budget, the least score that confidently keeps that share of a turn's successes."""
    scores = table.scores[table.success & table.decisions[:, index], index]
    scores = np.sort(scores[~np.isnan(scores)])
    kept = np.arange(1, len(scores) + 1)
    clopper_pearson = betaincinv(kept, len(scores) - kept + 1, ALPHA)
    return np.append(scores, np.inf)[np.searchsorted(clopper_pearson, budgets)]


def uniform_rule(table: ScoreTable, recall: float) -> RoundRule:
    """Make the paper's baseline with no search: each of R gates gets the budget recall^(1/R)."""
    gates = min(GATES, max(1, table.rounds.max() - 1))
    budget = recall ** (1 / gates)
    return _rule(gate_thresholds(table, index, [budget])[0] for index in range(gates))


class BudgetSearch:
    """Works out, all at once, what every vector of budgets saves and keeps on the validation episodes.

    Its arrays have an axis for each gate, with an entry for each of the `BUDGETS`.
    """

    def __init__(self, calibration: ScoreTable, validation: ScoreTable, cost: Cost = "generated") -> None:
        gates = min(GATES, calibration.scores.shape[1], validation.scores.shape[1])
        self._thresholds = [gate_thresholds(calibration, index) for index in range(gates)]
        # An episode passes a gate under the budgets from its level up, so the survivors of every vector at
        # once are cumulative sums over a histogram of levels.
        scores = np.where(validation.decisions & ~np.isnan(validation.scores), validation.scores, -np.inf)
        levels = [np.searchsorted(self._thresholds[index], scores[:, index]) for index in range(gates)]

        def surviving(weights: np.ndarray, first_gates: int) -> np.ndarray:
            """Sum the weights of the episodes that pass the first gates, under each vector of budgets."""
            later_gates = gates - first_gates
            totals = np.zeros((len(BUDGETS),) * first_gates + (1,) * later_gates)
            cells = levels[:first_gates] + [np.zeros(len(weights), dtype=int)] * later_gates
            np.add.at(totals, tuple(cells), weights)
            for axis in range(first_gates):
                totals = totals.cumsum(axis)
            return totals

        # A gate saves the remaining tokens of the episodes that reach it and do not pass it.
        after = validation.cost_after(cost)
        self._saved = sum(surviving(after[:, g], g) - surviving(after[:, g], g + 1) for g in range(gates))
        self._kept = surviving(validation.success, gates)
        self._successes = validation.success.sum()
        self._budgets = np.indices(self._kept.shape, np.int8)

    def best(self, recall: float, search: Search = "any") -> RoundRule | None:
        """Find the rule that saves most. It is None if no budgets both meet the target and save anything."""
        feasible = self._kept >= min(1, recall + MARGIN) * self._successes - 1e-9
        if search == "single_gate":
            feasible &= (self._budgets < len(BUDGETS) - 1).sum(axis=0) <= 1
        elif search == "uniform":
            feasible &= (self._budgets == self._budgets[0]).all(axis=0)
        saved = np.where(feasible, self._saved, 0)
        if not saved.any() or not self._successes:
            return None
        best = np.argwhere(saved == saved.max())[-1]  # Of equal savings, this is the most cautious.
        return _rule(float(options[budget]) for options, budget in zip(self._thresholds, best, strict=True))


def _rule(limits: Iterable[float]) -> RoundRule:
    return RoundRule(thresholds=tuple(float(limit) if math.isfinite(limit) else None for limit in limits))
