"""Makes a cascade from a table of scores, by fitting a priority and setting a threshold on it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .cascade import Cascade
from .files import digest
from .methods import certified, expected, paper
from .priority import Priority, fit_priority
from .splits import Split, split_episodes
from .table import ScoreTable
from .types import Cost, Method, Promise, check_settings

FOLDS = 5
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
    """Make a cascade from a table of scores. Import it from `doomcut.calibration`.

    Under `expected`, every episode both fits the priority and sets the threshold. The other methods use half
    of the table for each, and `split` replaces those halves. `priority` replaces the fit, and must have seen
    nothing of the calibration part. The promise `pool` needs episodes whose tasks were each drawn
    independently from the whole pool.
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
        return self._by_sample.take(self.split.calibrate)

    @cached_property
    def known(self) -> ScoreTable:
        """The fit part and the calibration part together."""
        return self.table.take(~self.split.test)

    @cached_property
    def search(self) -> paper.BudgetSearch:
        return paper.BudgetSearch(self.fit_part, self.calibration_part, self.cost)

    @cached_property
    def _by_sample(self) -> ScoreTable:
        """The table, with the split's independent samples as its units."""
        return replace(self.table, unit=self.split.samples_of(self.table.unit))

    @cached_property
    def _in_halves(self) -> tuple[Priority | None, np.ndarray]:
        """The fit part's priority, unless the scorer has its own, and its values on the calibration part."""
        part = self.calibration_part
        if part.priorities is not None and not self.given_priority:
            return None, part.priorities
        priority = self.given_priority or fit_priority(self.fit_part, self.cost)
        return priority, priority(part.scores, part.tokens)

    @cached_property
    def _cross_fitted(self) -> tuple[Priority | None, expected.Successes]:
        """The priority of all known episodes, and their successes under priorities that never saw them."""
        if self.given_priority:
            priority, values = self._in_halves
            return priority, expected.Successes(values, self.calibration_part)
        known = self._by_sample.take(~self.split.test)
        if known.priorities is not None:
            return None, expected.Successes(known.priorities, known, known.in_sample)
        priority = fit_priority(known, self.cost)
        values = np.full(known.scores.shape, np.nan)
        fold = np.unique(known.unit, return_inverse=True)[1] % FOLDS
        for index in np.unique(fold):
            held_out = fold == index
            without = fit_priority(known.take(~held_out), self.cost)
            # With nothing to learn from, the priority is the raw score, which is on another scale.
            if without.features != priority.features:
                without = priority
            values[held_out] = without(known.scores[held_out], known.tokens[held_out])
        return priority, expected.Successes(values, known, priority(known.scores, known.tokens))

    def cascade(self, recall: float, method: Method) -> Cascade:
        if method == "expected":
            return self._expected(recall)
        return self._certified(recall) if method == "certified" else self._paper(recall)

    def _expected(self, recall: float) -> Cascade:
        priority, successes = self._cross_fitted
        threshold = successes.threshold(recall)
        if threshold < math.inf:
            rule = expected.ThresholdRule(priority=priority, threshold=threshold)
            return self.with_rule(rule, recall, "expected")
        threshold = successes.extrapolated_threshold(recall)
        return self._with_few_successes(
            expected.ThresholdRule(priority=priority, threshold=threshold) if threshold < math.inf else None,
            recall,
            "expected",
            episodes=len(self.calibration_part if self.given_priority else self.known),
            required=expected.successes_required(recall, successes.design_effect),
            found=len(successes),
        )

    def _certified(self, recall: float) -> Cascade:
        part = self.calibration_part
        size = self.split.sample_size
        required = certified.successes_required(part, recall, size, self.delta)
        found = int(part.success.sum())
        if found < required:
            return self._with_few_successes(
                None, recall, "certified", episodes=len(part), required=required, found=found
            )
        priority, values = self._in_halves
        threshold = certified.certified_threshold(values, part, recall, size, self.delta)
        rule = expected.ThresholdRule(priority=priority, threshold=threshold)
        return self.with_rule(rule, recall, "certified")

    def _paper(self, recall: float) -> Cascade:
        at_first_gate = int((self.fit_part.success & (self.fit_part.rounds > 1)).sum())
        for part, required, found in (
            (self.fit_part, paper.SUCCESSES_REQUIRED, at_first_gate),
            (self.calibration_part, 1, int(self.calibration_part.success.sum())),
        ):
            if found < required:
                return self._with_few_successes(
                    None, recall, "paper", episodes=len(part), required=required, found=found
                )
        rule = self.search.best(recall)
        if rule:
            return self.with_rule(rule, recall, "paper")
        note = (
            f"No thresholds save tokens at a recall of {recall + paper.MARGIN:g}, the target plus the "
            "published method's margin; nothing will be aborted."
        )
        return self.with_rule(None, recall, "paper", note=note)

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

    def _with_few_successes(
        self,
        rule: expected.ThresholdRule | None,
        recall: float,
        method: Method,
        *,
        episodes: int,
        required: int,
        found: int,
    ) -> Cascade:
        note = "Too few successes to calibrate, so nothing will be aborted: "
        if rule:
            note = "Too few successes to calibrate, so the threshold is set well beyond all of them: "
        lacking = required - found
        verb = "is" if lacking == 1 else "are"
        note += f"{episodes} episodes held {found} of the {required} successes required; "
        note += f"{lacking} more {verb} needed."
        if found:
            enough = round(len(self.table) * required / found)
            note += f" At this success rate, collect about {enough} episodes."
        size = self.split.sample_size
        if size > 1 and method != "paper":
            note += f" Add tasks, not rollouts: a task's {size} episodes tell less than as many tasks."
        return self.with_rule(rule, recall, method, note=note, successes_needed=lacking)
