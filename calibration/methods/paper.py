"""`paper`: the per-round gates and budget search of Ruan et al., "Doomed from the Start" (arXiv 2607.06503).

Each of the first six rounds gets a threshold from a recall budget. Of all vectors of budgets, the one that
saves most on validation episodes, at a margin above the target, is taken. The margin is not a guarantee.
"""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel, FiniteFloat
from scipy.special import betaincinv

from ..table import ScoreTable
from ..types import Cost

ROUNDS = 6
BUDGETS = (0.85, 0.90, 0.95, 0.98, 0.99, 1.0)
ALPHA = 0.05
MARGIN = 0.02

SUCCESSES_REQUIRED = math.ceil(math.log(ALPHA) / math.log(BUDGETS[0]))
"""With fewer alive at a round, not even the loosest budget can be shown to hold."""

Search = Literal["any", "single_gate", "uniform"]
"""The vectors of budgets to try: all, or the paper's baselines of one gate and of one budget for all."""


class RoundRule(BaseModel, frozen=True):
    type: Literal["rounds"] = "rounds"
    thresholds: tuple[FiniteFloat | None, ...]
    """For rounds 1, 2, ...; None where the gate is off."""

    def flags(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        limits = [math.inf if limit is None else limit for limit in self.thresholds]
        return scores > (limits + [math.inf] * scores.shape[1])[: scores.shape[1]]


def gate_thresholds(table: ScoreTable, index: int) -> np.ndarray:
    """For each budget, the least score that confidently keeps that share of a round's successes."""
    scores = np.sort(table.scores[table.success & table.decisions[:, index], index])
    kept = np.arange(1, len(scores) + 1)
    clopper_pearson = betaincinv(kept, len(scores) - kept + 1, ALPHA)
    return np.append(scores, np.inf)[np.searchsorted(clopper_pearson, BUDGETS)]


def fit_paper(
    gates: ScoreTable, validation: ScoreTable, recall: float, cost: Cost = "generated", search: Search = "any"
) -> RoundRule | None:
    """None when no vector of budgets both meets the target and saves anything."""
    rounds = min(ROUNDS, gates.scores.shape[1], validation.scores.shape[1])
    thresholds = [gate_thresholds(gates, index) for index in range(rounds)]
    # An episode passes a gate under the budgets from its level up, so the survivors of every vector at
    # once are cumulative sums over a histogram of levels.
    scores = np.where(validation.decisions, validation.scores, -np.inf)
    levels = [np.searchsorted(thresholds[index], scores[:, index]) for index in range(rounds)]

    def surviving(weights: np.ndarray, first_gates: int) -> np.ndarray:
        shape = (len(BUDGETS),) * first_gates + (1,) * (rounds - first_gates)
        totals = np.zeros(shape)
        cells = levels[:first_gates] + [np.zeros(len(weights), dtype=int)] * (rounds - first_gates)
        np.add.at(totals, tuple(cells), weights)
        for axis in range(first_gates):
            totals = totals.cumsum(axis)
        return totals

    remaining = validation.cost_after(cost)
    saved = sum(surviving(remaining[:, r], r) - surviving(remaining[:, r], r + 1) for r in range(rounds))
    feasible = surviving(validation.success, rounds) >= (recall + MARGIN) * validation.success.sum() - 1e-9
    budgets = np.indices(feasible.shape)
    if search == "single_gate":
        feasible &= (budgets < len(BUDGETS) - 1).sum(axis=0) <= 1
    elif search == "uniform":
        feasible &= (budgets == budgets[0]).all(axis=0)
    saved = np.where(feasible, saved, 0)
    if not saved.any():
        return None
    best = np.argwhere(saved == saved.max())[-1]  # of equal savings, the most cautious
    chosen = (float(options[budget]) for options, budget in zip(thresholds, best, strict=True))
    return RoundRule(thresholds=tuple(limit if math.isfinite(limit) else None for limit in chosen))
