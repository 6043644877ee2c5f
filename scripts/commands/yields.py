"""Finds the recall target, and the simple rule's limit, that give the most successes per token.

The best of many noisy points flatters any rule. So each split chooses on the episodes that it knows, and only
that choice is replayed on its test part. doomcut and the simple rules are chosen and tested alike.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...calibration import ScoreTable
from ...calibration.calibrate import Calibration
from ...calibration.diagnostics import difficulty_bands
from ...calibration.evaluation import TARGETS
from ...calibration.replay import avoided_rounds
from ...calibration.splits import Split
from ..report.answers.question import Limit, Outlook, Yields
from .sources import Job

RECALLS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, *TARGETS, 0.99)
LIMITS = 60
"""Each simple rule is tried at up to this many limits, in equal ratios."""
NEARLY = 0.98
"""Of the settings with this share of the best yield, the one that keeps most successes is chosen."""


class _Effect(NamedTuple):
    """What one setting of a rule does to each episode."""

    kept: np.ndarray
    saved: np.ndarray


class YieldSearch:
    """It is shown each split's scores in turn, and keeps only their figures."""

    def __init__(self, table: ScoreTable, job: Job, counters: dict[str, np.ndarray]) -> None:
        self._table = table
        self._job = job
        self._costs = table.costs(job.cost)
        self._totals = self._costs.sum(axis=1)
        bands = difficulty_bands(table)
        # Where no hard task was solved, or tasks have one episode each, length is the only sign of hardness.
        self._hard_name = next((name for name in bands if name.startswith(("hard", "long"))), "")
        self._hard = bands.get(self._hard_name, np.zeros(len(table), bool))
        self._limits = [
            (rule, limit)
            for rule, counts in counters.items()
            for limit in _limits_of(counts[table.decisions])
        ]
        self._limit_effects = [self._effect(counters[rule] >= limit) for rule, limit in self._limits]
        self._curve = {target: Outlook() for target in RECALLS}
        self._targets: list[float] = []
        self._gate = Outlook()
        self._simple = Outlook()

    def add(self, split: Split, scored: ScoreTable) -> None:
        """`scored` has every episode's scores, which are out of fold where the scorer was fitted."""
        job = self._job
        parts = Calibration(scored, split, promise=job.promise, delta=job.delta, cost=job.cost)
        effects = [self._effect(parts.cascade(target, job.method).flags_in(scored)) for target in RECALLS]
        for target, effect in zip(RECALLS, effects, strict=True):
            self._record(self._curve[target], effect, split.test)
        chosen = self._choose(effects, ~split.test, audits=job.audit_probability or 0)
        self._targets.append(RECALLS[chosen])
        self._record(self._gate, effects[chosen], split.test)
        chosen = self._choose(self._limit_effects, ~split.test)
        self._record(self._simple, self._limit_effects[chosen], split.test)

    def yields(self) -> Yields:
        everything = np.ones(len(self._table), bool)
        chosen = self._choose(self._limit_effects, everything)
        own = Outlook()
        self._record(own, self._limit_effects[chosen], everything)
        rule, count = self._limits[chosen]
        limit = Limit(rule=rule, count=count, recall=own.mean_recall, saved=own.mean_saved)
        return Yields(
            curve=self._curve,
            target=statistics.median_high(self._targets),
            gate=self._gate,
            limit=limit if limit.saved else None,
            simple=self._simple,
            hard=self._hard_name,
        )

    def _effect(self, flags: np.ndarray) -> _Effect:
        avoided = avoided_rounds(flags, self._table)
        return _Effect(kept=avoided.sum(axis=1) == 0, saved=self._costs.sum(axis=1, where=avoided))

    def _choose(self, effects: Sequence[_Effect], known: np.ndarray, audits: float = 0) -> int:
        """Give the place of the best effect. Its recall counts one standard error lower, against luck."""
        successes = known & self._table.success
        count = max(1, successes.sum())
        recall = np.array([effect.kept[successes].sum() for effect in effects]) / count
        saved = np.array([effect.saved[known].sum() for effect in effects]) / max(
            1, self._totals[known].sum()
        )
        cautious = recall - np.sqrt(recall * (1 - recall) / count)
        gain = (audits + (1 - audits) * cautious) / (1 - (1 - audits) * saved).clip(1e-9)
        good = (gain >= NEARLY * gain.max()).nonzero()[0].tolist()
        return max(good, key=lambda place: (recall[place], saved[place], place))

    def _record(self, outlook: Outlook, effect: _Effect, test: np.ndarray) -> None:
        outlook.recall.append(float(effect.kept[test & self._table.success].mean()))
        outlook.saved.append(float(effect.saved[test].sum() / max(1, self._totals[test].sum())))
        outlook.flagged.append(float(1 - effect.kept[test].mean()))
        outlook.hard_successes += int(self._hard[test].sum())
        outlook.hard_kept += int(effect.kept[test & self._hard].sum())


def _limits_of(counts: np.ndarray) -> list[int]:
    """The last limit is never reached, so that to stop nothing is a candidate too."""
    highest = int(counts.max(initial=0)) + 1
    lowest = max(1, counts.min(initial=highest))
    return np.unique(np.geomspace(lowest, highest, LIMITS).round().astype(int)).tolist()
