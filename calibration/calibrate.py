"""## Too few successes

With too few successes, the cascade aborts nothing, and its `note` says how many more it needs. With the
scorer `combined`, `expected` first falls back on a token cap, which needs no fitting and so can calibrate on
the fit part too. That keeps the promise exactly if G = 1, and approximately otherwise.

A success is an episode whose reward reaches `env.success_reward`, unless the environment gives
`info["success"]`. If the rewards differ and none reaches it, `doomcut run` prints their range and stops. The
stored episodes serve for any other value, and you can add more if successes are only rare:

```sh
doomcut evaluate runs/job --success-at 0.8 --out answer                # `calibrate` takes it too
doomcut run job.yaml env.success_reward=0.8 --out runs/job --resume    # relabels the stored episodes
doomcut run job.yaml calibration.episodes=3000 --out runs/job --resume # runs the missing episodes
```

Relabelling rewrites `success` and `stop_reason`, and keeps the rewards. It is refused, as is `--success-at`,
if `info["success"]` overruled the reward in any episode. If the two always agreed, doomcut cannot tell that
`info["success"]` was given, so change the environment instead. After either resume, `run` calibrates again
and makes a new gated collection. The old one moves to `earlier/`.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .baselines import count_threshold, limit_of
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
    check_settings(recall, method, delta, promise, cost)
    table.check_scores()
    table.costs(cost)
    split = split or split_episodes(table.unit, promise, calibrate_share=0.5, test_share=0, seed=seed)
    parts = Calibration(table, split, promise, delta, cost, priority)
    seen = tuple(sorted(digest(str(name)) for name in {*parts.known.task, *parts.known.unit}))
    known = {"seen": seen, "source": {"table": table.checksum()}}
    if not table.decisions.any():
        known["note"] = (
            f"Every episode ends after one reply, so the gate had no chance to act. {MORE_DECISIONS}."
        )
    return parts.cascade(recall, method).model_copy(update=known)


@dataclass(frozen=True, eq=False)
class Calibration:
    """One split of a table. What all targets and methods have in common is worked out once."""

    table: ScoreTable
    split: Split
    promise: Promise
    delta: float
    cost: Cost
    given_priority: Priority | None = None

    @cached_property
    def fit(self) -> ScoreTable:
        return self.table.take(self.split.fit)

    @cached_property
    def held(self) -> ScoreTable:
        samples = self.split.samples
        return (self.table if samples is None else replace(self.table, unit=samples)).take(
            self.split.calibrate
        )

    @cached_property
    def known(self) -> ScoreTable:
        return self.table.take(~self.split.test)

    @cached_property
    def search(self) -> paper.BudgetSearch:
        return paper.BudgetSearch(self.fit, self.held, self.cost)

    @cached_property
    def _priority(self) -> tuple[Priority | None, np.ndarray]:
        """With its values on the calibration part."""
        if self.held.priorities is not None and not self.given_priority:
            return None, self.held.priorities
        priority = self.given_priority or fit_priority(self.fit, self.cost)
        return priority, priority(self.held.scores, self.held.tokens)

    def cascade(self, recall: float, method: Method) -> Cascade:
        size, delta = self.split.sample_size, self.delta if method == "certified" else None
        idle = Cascade(
            method=method, promise=self.promise, recall=recall, delta=delta, cost=self.cost, rule=None
        )
        for required, found, part in self._needs(recall, method):
            if found < required:
                advice = _shortage(
                    required, found, len(part), len(self.table), 1 if method == "paper" else size
                )
                rule, outcome = self._token_cap(recall) if method == "expected" else _NO_RULE
                note = f"Too few successes to calibrate{outcome}: {advice}"
                return idle.model_copy(
                    update={"rule": rule, "note": note, "successes_needed": required - found}
                )
        if method == "paper":
            if rule := self.search.best(recall):
                return idle.model_copy(update={"rule": rule})
            note = (
                f"No thresholds save tokens at a recall of {recall + paper.MARGIN:g}, the target plus the "
                "published method's margin; nothing will be aborted."
            )
            return idle.model_copy(update={"note": note})
        priority, values = self._priority
        if method == "expected":
            threshold = expected.risk_threshold(values, self.held, recall, size)
        else:
            threshold = certified.certified_threshold(values, self.held, recall, size, self.delta)
        return idle.model_copy(
            update={"rule": expected.ThresholdRule(priority=priority, threshold=threshold)}
        )

    def _needs(self, recall: float, method: Method) -> list[tuple[int, int, ScoreTable]]:
        """The successes required of a part, and those found there."""
        fit, held, size, found = self.fit, self.held, self.split.sample_size, int(self.held.success.sum())
        if method == "paper":
            return [
                (paper.SUCCESSES_REQUIRED, int((fit.success & (fit.rounds > 1)).sum()), fit),
                (1, found, held),
            ]
        if method == "expected":
            return [(expected.successes_required(recall, size), found, held)]
        return [(certified.successes_required(held, recall, size, self.delta), found, held)]

    def _token_cap(self, recall: float) -> tuple[expected.ThresholdRule | None, str]:
        """For a scorer with the simple rules among its candidates. A cap can calibrate on both parts."""
        if self.table.priorities is None:
            return _NO_RULE
        tokens = self.table.tokens.cumsum(axis=1)
        if (limit := limit_of(count_threshold(tokens, self.table, self.split, recall), tokens)) is None:
            return _NO_RULE
        threshold = float(TOKEN_CAP(np.zeros((1, 1)), np.array([[limit - 0.5]]))[0, 0])
        rule = expected.ThresholdRule(priority=TOKEN_CAP, threshold=threshold)
        return rule, f" the scorer, so the rule is a token cap of {limit:,}"


_NO_RULE = None, ", so nothing will be aborted"


def _shortage(required: int, held: int, part: int, episodes: int, sample_size: int) -> str:
    lacking = required - held
    note = (
        f"{part} episodes held {held} of the {required} successes required; "
        f"{lacking} more {'is' if lacking == 1 else 'are'} needed."
    )
    if held:
        note += f" At this success rate, collect about {round(episodes * required / held)} episodes."
    if sample_size > 1:
        note += f" Add tasks, not rollouts: with {sample_size} episodes a task, more successes are needed."
    return note
