"""Calibrates every rule afresh in each of many splits, and replays it on that split's test part."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from .baselines import calibrate_limit, calibrate_limits, cap_counts, reaches_limit
from .calibrate import Calibration
from .diagnostics import AUC_TURNS, difficulty_bands, ordered_pairs
from .evaluation import CURVE, NO_SCORER, TARGETS, Auc, Band, Evaluation, Result
from .methods.paper import uniform_rule
from .published import published_share
from .replay import avoided_rounds, overhead_share, share_of
from .splits import Split, split_episodes, split_samples
from .table import ScoreTable
from .types import Cost, Promise, check_settings


@dataclass(frozen=True, eq=False)
class Scored:
    """All the episodes, under scorers that have seen nothing of one split's test part."""

    tables: dict[str, ScoreTable]
    """Each scorer's table. The first is the default scorer's. Outside the test part, it is out of fold."""
    for_certified: dict[str, ScoreTable] = field(default_factory=dict)
    """The tables of scorers that were fitted on the fit part alone. Only these get the rule `certified`."""
    ranked: dict[str, ScoreTable] = field(default_factory=dict)
    """Further scores, of which only the AUC is measured."""
    overheads: dict[str, np.ndarray] = field(default_factory=dict)
    """`[episodes, turns]`: what each of a scorer's scores cost, in the policy's tokens."""


def evaluate(
    table: ScoreTable,
    splits: int = 20,
    promise: Promise = "new_tasks",
    *,
    cost: Cost = "generated",
    delta: float = 0.05,
    test_share: float = 0.25,
    calibrate_share: float | None = None,
    seed: int = 0,
    score: Callable[[Split], Scored] | None = None,
    counters: dict[str, np.ndarray] | None = None,
    track: Callable[[range], Iterable[int]] = iter,
    samples: np.ndarray | None = None,
) -> Evaluation:
    """Measure every rule on held-out episodes.

    `score` fits scorers for a split, in place of the table's own scores. `counters` are the
    `[episodes, turns]` counts of the simple rules. `samples` are kept whole in place of the units.
    """
    check_settings(delta=delta, promise=promise, cost=cost)
    table.costs(cost)  # This raises if the table lacks a column that the cost needs.
    if calibrate_share is None:
        calibrate_share = (1 - test_share) / 2
    if not (test_share > 0 and calibrate_share > 0 and test_share + calibrate_share < 1):
        raise ValueError(f"a test share of {test_share:g} leaves nothing to test, to fit or to calibrate on")
    if splits < 1:
        raise ValueError(f"splits must be at least 1, not {splits}")

    if samples is None and promise == "pool":  # The promise is for more episodes of these same tasks.
        samples = np.arange(len(table))
    trials = _Trials(table, counters or cap_counts(table), promise=promise, cost=cost, delta=delta)
    for index in track(range(splits)):
        if samples is None:
            split = split_episodes(table.unit, promise, calibrate_share, test_share, seed=seed + index)
        else:
            split = split_samples(samples, calibrate_share, test_share, seed=seed + index)
        if table.success[split.test].any():
            trials.add(split, score(split) if score else Scored({"scores": table}, {"scores": table}))
    if not trials.splits:
        raise ValueError(
            f"{len(table)} episodes of {len(set(table.unit))} tasks, with {table.success.sum()} successes, "
            "are too few to evaluate: no split held out a success. Collect more tasks, a hundred if you can"
        )
    results = trials.results()
    return Evaluation(
        episodes=len(table),
        successes=int(table.success.sum()),
        units=len(set(table.unit)),
        splits=len(trials.splits),
        shares=(1 - calibrate_share - test_share, calibrate_share, test_share),
        promise=promise,
        cost=cost,
        delta=delta,
        default_scorer=results[0].scorer,
        results=results,
        aucs=trials.aucs(),
        bands=trials.bands(),
        sample_size=trials.splits[0].sample_size,
    )


class _Trials:
    """Adds up the figures of the splits so far."""

    def __init__(
        self, table: ScoreTable, counters: dict[str, np.ndarray], promise: Promise, cost: Cost, delta: float
    ) -> None:
        self.splits: list[Split] = []
        self._table = table
        self._counters = counters
        self._promise: Promise = promise
        self._cost: Cost = cost
        self._delta = delta
        self._results: dict[tuple[str, str, float], Result] = {}
        # For each rule at the first target, this counts the splits in which each episode was kept.
        self._kept: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(table)))
        # For each scorer, this sums the `ordered_pairs` across tasks and within them.
        self._pairs: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, AUC_TURNS, 2)))

    def add(self, split: Split, scored: Scored) -> None:
        self.splits.append(split)
        default = next(iter(scored.tables))
        test = self._table.take(split.test)
        flags = {
            name: self._scored_flags(table, scored.for_certified.get(name), split)
            for name, table in scored.tables.items()
        }
        flags[NO_SCORER] = self._simple_flags(split)
        for target in CURVE:
            for scorer, by_target in flags.items():
                for rule, flagged in by_target[target].items():
                    avoided = avoided_rounds(flagged, test)
                    kept = avoided.sum(axis=1) == 0
                    overhead = 0.0
                    if scorer in scored.overheads:
                        overhead = overhead_share(avoided, scored.overheads[scorer][split.test], test)
                    blank = Result(scorer=scorer, rule=rule, target=target)
                    result = self._results.setdefault((scorer, rule, target), blank)
                    result.recall.append(float(kept[test.success].mean()))
                    result.saved.append(share_of(test.costs(self._cost), avoided) - overhead)
                    result.overhead.append(overhead)
                    result.saved_as_published.append(published_share(avoided, test) - overhead)
                    if target == TARGETS[0] and scorer in (default, NO_SCORER) and rule != "oracle":
                        self._kept[rule][split.test] += kept
        for name, table in (scored.tables | scored.ranked).items():
            self._pairs[name][0] += ordered_pairs(table.take(split.test), within_task=False)
            self._pairs[name][1] += ordered_pairs(table.take(split.test), within_task=True)

    def _scored_flags(
        self, table: ScoreTable, for_certified: ScoreTable | None, split: Split
    ) -> dict[float, dict[str, np.ndarray]]:
        """Give the test part's flags, by target and by rule."""
        parts = Calibration(table, split, promise=self._promise, delta=self._delta, cost=self._cost)
        test = table.take(split.test)
        flags = {target: {"expected": parts.cascade(target, "expected").flags_in(test)} for target in CURVE}
        if for_certified is not None:
            halves = replace(parts, table=for_certified)
            own_test = for_certified.take(split.test)
            for target in CURVE:
                flags[target]["certified"] = halves.cascade(target, "certified").flags_in(own_test)
        for target in CURVE:
            cascades = {
                "paper": parts.cascade(target, "paper"),
                "single_gate": parts.with_rule(parts.search.best(target, "single_gate"), target, "paper"),
                "uniform": parts.with_rule(uniform_rule(parts.known, target), target, "paper"),
            }
            flags[target] |= {rule: cascade.flags_in(test) for rule, cascade in cascades.items()}
        return flags

    def _simple_flags(self, split: Split) -> dict[float, dict[str, np.ndarray]]:
        """Give the test part's flags under the simple rules and the oracle, by target and by rule."""
        flags = defaultdict(dict)
        for rule, counts in self._counters.items():
            limits = calibrate_limits(counts, self._table, split, CURVE)
            for target, limit in zip(CURVE, limits, strict=True):
                flags[target][rule] = reaches_limit(counts[split.test], limit)
        failures = self._table.decisions & ~self._table.success[:, None]
        for target in CURVE:
            flags[target]["oracle"] = failures[split.test]
        return flags

    def results(self) -> list[Result]:
        """List the results. Each simple rule gets the limit to use in a job, set on all the episodes."""
        nothing_held_out = replace(self.splits[0], test=np.zeros(len(self._table), dtype=bool))
        for rule, counts in self._counters.items():
            for target in CURVE:
                result = self._results[NO_SCORER, rule, target]
                result.limit = calibrate_limit(counts, self._table, nothing_held_out, target)
                if result.limit is not None:
                    self._replay_limit(result, reaches_limit(counts, result.limit))
        return list(self._results.values())

    def _replay_limit(self, result: Result, flags: np.ndarray) -> None:
        """A split may have set another limit, so the one that is named needs figures of its own."""
        avoided = avoided_rounds(flags, self._table)
        kept = avoided.sum(axis=1) == 0
        costs = self._table.costs(self._cost)
        for split in self.splits:
            result.limit_recall.append(float(kept[split.test & self._table.success].mean()))
            result.limit_saved.append(share_of(costs[split.test], avoided[split.test]))

    def aucs(self) -> list[Auc]:
        alive = self._table.decisions[:, :AUC_TURNS].mean(axis=0)
        return [
            Auc(
                scorer=name,
                round=index + 1,
                alive=alive[index],
                pooled=_ratio(pooled[index, 0], pooled[index, 1]),
                within_task=_ratio(within[index, 0], within[index, 1]),
            )
            for name, (pooled, within) in self._pairs.items()
            for index in alive.nonzero()[0].tolist()
        ]

    def bands(self) -> list[Band]:
        tested = np.sum([split.test for split in self.splits], axis=0)
        bands = []
        for name, band in difficulty_bands(self._table).items():
            recall = {rule: _ratio(kept[band].sum(), tested[band].sum()) for rule, kept in self._kept.items()}
            bands.append(Band(name=name, successes=int(band.sum()), recall=recall))
        return bands


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
