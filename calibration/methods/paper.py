"""## The published method

`paper` follows Ruan et al., "Doomed from the Start" (arXiv 2607.06503), and their code
(x66ccff/recall-controlled-early-abort).

Each of the first six turns gets a Clopper-Pearson threshold from a recall budget of its own. Of the 46,656
combinations of budgets, it takes the one that saves most at a validation recall of the target plus 0.02 (at
most 1). That margin is not a guarantee.

Where there are activations, its scorer is `stack`. For each turn, a logistic model reads a probe's logit, the
reply's mean log-probability and tokens, the prefix's length and the errors so far. It is cross-fitted in five
folds by task, over the fit and calibration parts together. Without activations, `paper` uses whatever scores
there are.

The paper counts savings differently, and every evaluation gives both counts. With long observations, the
published share can be the smaller one.

| | doomcut | The paper |
|---|---|---|
| Tokens counted | Generated | Generated, observations and templates |
| The turn that was scored | Is spent | Is saved |
| An episode's last turn | Is not scored | May be aborted |

`doomcut evaluate RUN` also adds rows *as published*, which follow the paper's whole protocol. `stack` is
cross-fitted over all tasks, and scores last turns too. A fifth of the tasks set the thresholds, a fifth
choose the budgets, and the rest test. doomcut takes the layer whose probe has the least loss, and cross-fits
once for all splits.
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

ROUNDS = 6
BUDGETS = (0.85, 0.90, 0.95, 0.98, 0.99, 1.0)
ALPHA = 0.05
MARGIN = 0.02

SUCCESSES_REQUIRED = math.ceil(math.log(ALPHA) / math.log(BUDGETS[0]))
"""With fewer alive at a round, not even the loosest budget can be shown to hold."""

Search = Literal["any", "single_gate", "uniform"]
"""The vectors of budgets to try: all, those with one gate, or those with one budget for all gates."""


class RoundRule(BaseModel, frozen=True):
    type: Literal["rounds"] = "rounds"
    thresholds: tuple[FiniteFloat | None, ...]
    """For rounds 1, 2, ...; None where the gate is off."""

    def threshold_at(self, turns: ArrayLike) -> np.ndarray:
        """Give each turn's threshold, which is infinite where its gate is off and after the last gate."""
        limits = [math.inf if limit is None else limit for limit in self.thresholds]
        limits.append(math.inf)
        return np.take(limits, np.subtract(turns, 1), mode="clip")


def gate_thresholds(table: ScoreTable, index: int, budgets: Sequence[float] = BUDGETS) -> np.ndarray:
    """For each budget, the least score that confidently keeps that share of a round's successes."""
    scores = table.scores[table.success & table.decisions[:, index], index]
    scores = np.sort(scores[~np.isnan(scores)])
    kept = np.arange(1, len(scores) + 1)
    clopper_pearson = betaincinv(kept, len(scores) - kept + 1, ALPHA)
    return np.append(scores, np.inf)[np.searchsorted(clopper_pearson, budgets)]


def uniform_rule(table: ScoreTable, recall: float) -> RoundRule:
    """The paper's baseline with no search: each of R gates gets the budget recall^(1/R)."""
    rounds = min(ROUNDS, max(1, table.rounds.max() - 1))
    return _rule(gate_thresholds(table, index, [recall ** (1 / rounds)])[0] for index in range(rounds))


class BudgetSearch:
    """What every vector of budgets saves and keeps on the validation episodes."""

    def __init__(self, gates: ScoreTable, validation: ScoreTable, cost: Cost = "generated") -> None:
        rounds = min(ROUNDS, gates.scores.shape[1], validation.scores.shape[1])
        self._thresholds = [gate_thresholds(gates, index) for index in range(rounds)]
        # An episode passes a gate under the budgets from its level up, so the survivors of every vector at
        # once are cumulative sums over a histogram of levels.
        scores = np.where(validation.decisions & ~np.isnan(validation.scores), validation.scores, -np.inf)
        levels = [np.searchsorted(self._thresholds[index], scores[:, index]) for index in range(rounds)]

        def surviving(weights: np.ndarray, first_gates: int) -> np.ndarray:
            shape = (len(BUDGETS),) * first_gates + (1,) * (rounds - first_gates)
            totals = np.zeros(shape)
            cells = levels[:first_gates] + [np.zeros(len(weights), dtype=int)] * (rounds - first_gates)
            np.add.at(totals, tuple(cells), weights)
            for axis in range(first_gates):
                totals = totals.cumsum(axis)
            return totals

        after = validation.cost_after(cost)
        self._saved = sum(surviving(after[:, r], r) - surviving(after[:, r], r + 1) for r in range(rounds))
        self._kept, self._successes = surviving(validation.success, rounds), validation.success.sum()
        self._budgets = np.indices(self._kept.shape, np.int8)

    def best(self, recall: float, search: Search = "any") -> RoundRule | None:
        """None when no vector of budgets both meets the target and saves anything."""
        feasible = self._kept >= min(1, recall + MARGIN) * self._successes - 1e-9
        if search == "single_gate":
            feasible &= (self._budgets < len(BUDGETS) - 1).sum(axis=0) <= 1
        elif search == "uniform":
            feasible &= (self._budgets == self._budgets[0]).all(axis=0)
        saved = np.where(feasible, self._saved, 0)
        if not saved.any() or not self._successes:
            return None
        best = np.argwhere(saved == saved.max())[-1]  # of equal savings, the most cautious
        return _rule(float(options[budget]) for options, budget in zip(self._thresholds, best, strict=True))


def fit_paper(
    gates: ScoreTable, validation: ScoreTable, recall: float, cost: Cost = "generated", search: Search = "any"
) -> RoundRule | None:
    """One search, in one call."""
    return BudgetSearch(gates, validation, cost).best(recall, search)


def _rule(limits: Iterable[float]) -> RoundRule:
    return RoundRule(thresholds=tuple(float(limit) if math.isfinite(limit) else None for limit in limits))
