"""Calibrate every rule afresh in each of many splits, and replay it on that split's held-out tasks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from .baselines import count_threshold, limit_of, round_numbers
from .calibrate import Calibration
from .cascade import Cascade
from .diagnostics import AUC_ROUNDS, difficulty_bands, ordered_pairs
from .evaluation import CURVE, TARGETS, Auc, Band, Evaluation, Result
from .methods.expected import risk_threshold
from .methods.paper import uniform_rule
from .replay import avoided_rounds, overhead_share, published_share
from .splits import Split, split_episodes, split_samples
from .table import ScoreTable
from .types import Cost, Promise, check_settings


@dataclass(frozen=True, eq=False)
class Scored:
    """All the episodes, under scorers that were fitted on one split's fit part alone."""

    tables: dict[str, ScoreTable]
    """By scorer. The first is the default one, and two names may share a table."""
    ranked: dict[str, ScoreTable] = field(default_factory=dict)
    """Further scores, for their AUC alone."""
    overheads: dict[str, np.ndarray] = field(default_factory=dict)
    """`[episodes, rounds]`: what each of a scorer's scores cost, in the policy's tokens."""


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
    """By default the table's own scores are used, and half of what is not held out calibrates.

    `score` refits scorers in their place. `counters` are the `[episodes, rounds]` counts of the simple stops.
    `samples` are kept whole in place of the units, as in `split_samples`.
    """
    check_settings(TARGETS[0], delta=delta, promise=promise, cost=cost)
    table.costs(cost)
    calibrate_share = (1 - test_share) / 2 if calibrate_share is None else calibrate_share
    if not (test_share > 0 and calibrate_share > 0 and test_share + calibrate_share < 1):
        raise ValueError(f"a test share of {test_share:g} leaves nothing to test, to fit or to calibrate on")
    if splits < 1:
        raise ValueError(f"splits must be at least 1, not {splits}")
    counters = counters or {"token_cap": table.tokens.cumsum(axis=1), "turn_cap": round_numbers(table)}
    trials, size = _Trials(table, promise, cost, delta, counters), 1
    for index in track(range(splits)):
        shares = calibrate_share, test_share, seed + index
        split = (
            split_episodes(table.unit, promise, *shares)
            if samples is None
            else split_samples(samples, *shares)
        )
        size = split.sample_size
        if table.success[split.test].any():
            trials.add(split, score(split) if score else Scored({"scores": table}))
    if not trials.results:
        raise ValueError(
            f"{len(table)} episodes of {len(set(table.unit))} tasks, with {table.success.sum()} successes, "
            "are too few to evaluate: no split held out a success. Collect more tasks, a hundred if you can"
        )
    for rule, counts in counters.items():
        for target in CURVE:
            trials.results["", rule, target].limit = limit_of(
                risk_threshold(counts, table, target, size), counts
            )
    first = next(iter(trials.results.values()))
    return Evaluation(
        episodes=len(table),
        successes=int(table.success.sum()),
        units=len(set(table.unit)),
        splits=len(first.recall),
        shares=(1 - calibrate_share - test_share, calibrate_share, test_share),
        promise=promise,
        cost=cost,
        delta=delta,
        default_scorer=first.scorer,
        results=list(trials.results.values()),
        aucs=trials.aucs(),
        bands=trials.bands(),
        sample_size=size,
    )


class _Trials:
    """Totals over the splits so far."""

    def __init__(
        self, table: ScoreTable, promise: Promise, cost: Cost, delta: float, counters: dict[str, np.ndarray]
    ) -> None:
        self._table, self._delta, self._counters = table, delta, counters
        self._promise: Promise = promise
        self._cost: Cost = cost
        self._bands = difficulty_bands(table)
        self._kept: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, len(table))))
        """By rule: how often each episode was kept, and how often it was tested."""
        self._pairs: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, AUC_ROUNDS, 2)))
        self.results: dict[tuple[str, str, float], Result] = {}

    def add(self, split: Split, scored: Scored) -> None:
        test, default = self._table.take(split.test), next(iter(scored.tables))
        costs = test.costs(self._cost)
        terms = self._promise, self._delta, self._cost
        parts = {
            table: (Calibration(table, split, *terms), table.take(split.test))
            for table in scored.tables.values()
        }
        for target in CURVE:
            by_table = {table: dict(_scored_flags(*each, target)) for table, each in parts.items()}
            rules = {scorer: by_table[table] for scorer, table in scored.tables.items()}
            rules[""] = self._simple_flags(split, target)
            for scorer, rule, flags in (
                (name, *item) for name, each in rules.items() for item in each.items()
            ):
                avoided = avoided_rounds(flags, test)
                kept, overhead = avoided.sum(axis=1) == 0, 0.0
                if scorer in scored.overheads:
                    overhead = overhead_share(flags, scored.overheads[scorer][split.test], test)
                blank = Result(scorer=scorer, rule=rule, target=target)
                result = self.results.setdefault((scorer, rule, target), blank)
                result.recall.append(float(kept[test.success].mean()))
                result.saved.append(float(costs[avoided].sum() / max(1, costs.sum())) - overhead)
                result.overhead.append(overhead)
                result.saved_as_published.append(published_share(avoided, test) - overhead)
                if target == TARGETS[0] and scorer in (default, "") and rule != "oracle":
                    self._kept[rule][:, split.test] += kept, np.ones(len(kept))
        for name, table in (scored.tables | scored.ranked).items():
            self._pairs[name] += [ordered_pairs(table.take(split.test), within) for within in (False, True)]

    def _simple_flags(self, split: Split, target: float) -> dict[str, np.ndarray]:
        """By rule, on the test part."""
        flags = {
            rule: counts[split.test] > count_threshold(counts, self._table, split, target)
            for rule, counts in self._counters.items()
        }
        return flags | {"oracle": (self._table.decisions & ~self._table.success[:, None])[split.test]}

    def aucs(self) -> list[Auc]:
        alive = self._table.decisions[:, :AUC_ROUNDS].mean(axis=0)
        return [
            Auc(
                scorer=name,
                round=index + 1,
                alive=alive[index],
                pooled=_ratio(*pooled[index]),
                within_task=_ratio(*within[index]),
            )
            for name, (pooled, within) in self._pairs.items()
            for index in alive.nonzero()[0].tolist()
        ]

    def bands(self) -> list[Band]:
        return [
            Band(
                name=name,
                successes=int(band.sum()),
                recall={rule: _ratio(*counts[:, band].sum(axis=1)) for rule, counts in self._kept.items()},
            )
            for name, band in self._bands.items()
        ]


def _scored_flags(parts: Calibration, test: ScoreTable, target: float) -> Iterator[tuple[str, np.ndarray]]:
    for method in ("expected", "certified", "paper"):
        yield method, parts.cascade(target, method).flags_in(test)
    baselines = {
        "single_gate": parts.search.best(target, "single_gate"),
        "uniform": uniform_rule(parts.known, target),
    }
    for name, rule in baselines.items():
        yield name, Cascade(method="paper", promise=parts.promise, recall=target, rule=rule).flags_in(test)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
