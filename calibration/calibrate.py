"""Makes a cascade from a table of scores: one part fits the priority, and another sets the threshold."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .baselines import calibrate_limit
from .cascade import Cascade
from .files import digest
from .methods import certified, expected, paper
from .priority import TOKEN_CAP, Priority, fit_priority
from .splits import Split, split_episodes
from .table import ScoreTable
from .types import Cost, Method, Promise, check_settings

MORE_DECISIONS = (
    "A gate acts between turns, and with gate.every_tokens also inside a long reply, after every so many "
    "tokens: collect with that set well under a reply's length (docs/collector.md)"
)


def calibrate(
    table: ScoreTable,
    recall: float = 0.9,
    method: Method = "expected",
    promise: Promise = "new_tasks",
    *,
    delta: float = 0.05,
    cost: Cost = "generated",
    seed: int = 0,
    split: Split | None = None,
    priority: Priority | None = None,
) -> Cascade:
    """Make a cascade from a table of scores. Half of the table fits the priority, and half calibrates.

    Import it from `doomcut.calibration`. The promise `pool` needs episodes whose tasks were each drawn
    independently from the whole pool. `split` replaces the two halves. `priority` replaces the fit, and must
    have seen nothing of the calibration part.
    """
    check_settings(recall, method=method, delta=delta, promise=promise, cost=cost)
    table.check_scores()
    table.costs(cost)  # This raises if the table lacks a column that the cost needs.
    split = split or split_episodes(table.unit, promise, calibrate_share=0.5, test_share=0, seed=seed)
    parts = Calibration(table, split, promise=promise, delta=delta, cost=cost, given_priority=priority)
    names = {*parts.known.task, *parts.known.unit}
    update = {
        "seen": tuple(sorted(digest(str(name)) for name in names)),
        "source": {"table": table.checksum()},
    }
    if not table.decisions.any():
        update["note"] = (
            f"Every episode ends after one reply, so the gate had no chance to act. {MORE_DECISIONS}."
        )
    return parts.cascade(recall, method).model_copy(update=update)


@dataclass(frozen=True, eq=False)
class Calibration:
    """One split of a table. It caches the work that all targets and methods have in common."""

    table: ScoreTable
    split: Split
    promise: Promise
    delta: float
    cost: Cost
    given_priority: Priority | None = None

    @cached_property
    def fit_part(self) -> ScoreTable:
        return self.table.take(self.split.fit)

    @cached_property
    def calibration_part(self) -> ScoreTable:
        """Its units are the split's independent samples."""
        samples = self.table.unit if self.split.samples is None else self.split.samples
        return replace(self.table, unit=samples).take(self.split.calibrate)

    @cached_property
    def known(self) -> ScoreTable:
        """The fit part and the calibration part together."""
        return self.table.take(~self.split.test)

    @cached_property
    def search(self) -> paper.BudgetSearch:
        return paper.BudgetSearch(self.fit_part, self.calibration_part, self.cost)

    @cached_property
    def _priority(self) -> tuple[Priority | None, np.ndarray]:
        """The priority, unless the scorer gives its own, and the priorities of the calibration part."""
        part = self.calibration_part
        if part.priorities is not None and not self.given_priority:
            return None, part.priorities
        priority = self.given_priority or fit_priority(self.fit_part, self.cost)
        return priority, priority(part.scores, part.tokens)

    def cascade(self, recall: float, method: Method) -> Cascade:
        for part, required, found in self._successes(recall, method):
            if found < required:
                return self._fallback(recall, method, episodes=len(part), required=required, found=found)
        if method == "paper":
            rule = self.search.best(recall)
            if rule:
                return self.with_rule(rule, recall, method)
            note = (
                f"No thresholds save tokens at a recall of {recall + paper.MARGIN:g}, the target plus the "
                "published method's margin; nothing will be aborted."
            )
            return self.with_rule(None, recall, method, note=note)
        priority, values = self._priority
        part = self.calibration_part
        size = self.split.sample_size
        if method == "expected":
            threshold = expected.risk_threshold(values, part, recall, size)
        else:
            threshold = certified.certified_threshold(values, part, recall, size, self.delta)
        return self.with_rule(expected.ThresholdRule(priority=priority, threshold=threshold), recall, method)

    def with_rule(
        self,
        rule: expected.ThresholdRule | paper.RoundRule | None,
        recall: float,
        method: Method,
        note: str = "",
        successes_needed: int = 0,
    ) -> Cascade:
        return Cascade(
            method=method,
            promise=self.promise,
            recall=recall,
            delta=self.delta if method == "certified" else None,
            cost=self.cost,
            rule=rule,
            note=note,
            successes_needed=successes_needed,
        )

    def _successes(self, recall: float, method: Method) -> list[tuple[ScoreTable, int, int]]:
        """List each part that must hold successes, with the number required and the number found."""
        part = self.calibration_part
        size = self.split.sample_size
        found = int(part.success.sum())
        if method == "expected":
            return [(part, expected.successes_required(recall, size), found)]
        if method == "certified":
            return [(part, certified.successes_required(part, recall, size, self.delta), found)]
        at_first_gate = int((self.fit_part.success & (self.fit_part.rounds > 1)).sum())
        return [(self.fit_part, paper.SUCCESSES_REQUIRED, at_first_gate), (part, 1, found)]

    def _fallback(self, recall: float, method: Method, episodes: int, required: int, found: int) -> Cascade:
        """Make the cascade for too few successes. It is a token cap where that can keep the promise."""
        rule = None
        note = "Too few successes to calibrate, so nothing will be aborted: "
        # Only a scorer with its own priorities has the simple rules among its candidates.
        if method == "expected" and self.table.priorities is not None:
            limit = calibrate_limit(self.table.tokens.cumsum(axis=1), self.table, self.split, recall)
            if limit is not None:
                just_below = TOKEN_CAP(scores=np.zeros((1, 1)), tokens=np.array([[limit - 0.5]]))
                rule = expected.ThresholdRule(priority=TOKEN_CAP, threshold=just_below.item())
                note = f"Too few successes to calibrate the scorer, so the rule is a token cap of {limit:,}: "

        lacking = required - found
        verb = "is" if lacking == 1 else "are"
        note += f"{episodes} episodes held {found} of the {required} successes required; "
        note += f"{lacking} more {verb} needed."
        if found:
            enough = round(len(self.table) * required / found)
            note += f" At this success rate, collect about {enough} episodes."
        size = self.split.sample_size
        if size > 1 and method != "paper":
            note += f" Add tasks, not rollouts: with {size} episodes a task, more successes are needed."
        return self.with_rule(rule, recall, method, note=note, successes_needed=lacking)
