"""Judges episodes in batches, each with one policy and its own allowance of aborts."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

from .budget import Allowance, RecallBudget
from .outcome import Outcome
from .policy import Policy
from .session import Decider, Session
from .types import START, Forecast, Metrics, Query, SessionSetup, Verdict

LEAST_BATCH = 16
MOST_BATCHES = 32
"""A session that is still open after this many later batches counts as lost, and its audit as a success."""


@dataclass(eq=False)
class GateBatch(Decider):
    """Episodes that are judged by one scorer and one threshold, from `Gate.open_batch`.

    It can be pickled, and decides without its gate. Use a batch, or each of its parts, from one thread.
    """

    shared_setup: SessionSetup
    policy: Policy | None
    """None while the gate has no scorer yet."""
    allowance: Allowance
    size: float = math.inf
    """The number of episodes that it was opened for."""
    forecasts_are_baselines: bool = False
    skips_tasks: bool = False

    @property
    def number(self) -> int:
        return self.shared_setup.batch

    @property
    def scored(self) -> bool:
        return self.shared_setup.scored

    @property
    def audit_probability(self) -> float:
        return self.allowance.audit_probability

    @property
    def unlimited(self) -> bool:
        """Whether it may abort every one of its episodes, so that its allowance cannot run out midway."""
        return self.allowance.most_aborts >= self.size

    def part(self, index: int, parts: int, tasks: Iterable[str] | None = None) -> Self:
        """Return the copy to send to process `index` of `parts`. The parts share out the allowed aborts.

        Given the `tasks` that the process will run, the copy holds only their history, and so stays small.
        """
        most_aborts = self.allowance.most_aborts
        if not self.unlimited:
            most_aborts = len(range(index, int(most_aborts), parts))
        policy = self.policy
        if policy and policy.history and tasks is not None:
            policy = replace(policy, history=policy.history.only(tasks))
        return replace(self, policy=policy, allowance=Allowance(self.audit_probability, most_aborts))

    def start(self, task: str, visit: int, sample: int) -> Session:
        """Begin an episode in this process. After `finish`, take its `example()` to `Gate.close_batch`."""
        return Session(self, self.setup(task, visit), task, visit, sample)

    def setup(self, task: str, visit: int | None) -> SessionSetup:
        """Return what a session must know. It holds what the task's history says before the first turn."""
        setup = self.shared_setup
        if not self.policy or not (self.forecasts_are_baselines or self.skips_tasks):
            return setup
        past = self.policy.past(str(task), setup.default_group - 1 if visit is None else visit)
        forecast = self.policy.forecaster.forecast(START, past)
        return replace(
            setup,
            start_forecast=(forecast.reward, forecast.variance) if self.forecasts_are_baselines else None,
            flagged_at_start=self.skips_tasks and self.policy.flags(forecast, turn=0),
        )

    def decide(self, queries: list[Query]) -> list[Verdict]:
        return [self.judge(query, charge_to=self) for query in queries]

    def judge(self, query: Query, *, charge_to: "GateBatch | None") -> Verdict:
        """Forecast by this batch's policy, and count any abort or audit in the allowance of `charge_to`."""
        assert self.policy
        forecaster = self.policy.forecaster
        checkpoint = query.checkpoint
        lack = forecaster.lacks(checkpoint) if checkpoint.turn else None
        if lack:
            return Verdict(forecast=None, cause=f"the gate needs {lack}")
        past = self.policy.past(query.task, query.history_before)
        forecast = forecaster.forecast(checkpoint, past, query.earlier_scores)
        if math.isnan(forecast.score):
            return Verdict(forecast=None, cause="the score is not a number")
        # A flag ignores the allowance, which depends on how other episodes went. Unbiasedness needs that.
        flagged = self.policy.flags(forecast, checkpoint.turn)
        if not flagged or query.draw is None:
            return Verdict(forecast, flagged)
        verdict = self._lower_chance(query, forecast, charge_to) if charge_to else Verdict(forecast, flagged)
        if query.chance == 1 or verdict.chance <= query.draw:  # only a new flag or an abort is explained
            verdict = verdict._replace(cause=forecaster.cause(checkpoint, past))
        return verdict

    def metrics(self) -> Metrics:
        policy = self.policy
        if not policy:
            return dict(NO_BATCH_METRICS)
        threshold = policy.threshold
        if policy.cascade and policy.cascade.rule:
            threshold = float(policy.cascade.rule.threshold_at(1))
        most_aborts = self.allowance.most_aborts
        return {
            "gate/audit_probability": self.audit_probability,
            "gate/aborts_allowed": most_aborts if most_aborts < math.inf else None,
            "gate/threshold": threshold if abs(threshold) < 1e300 else None,
        }

    def _lower_chance(self, query: Query, forecast: Forecast, charge_to: "GateBatch") -> Verdict:
        assert self.policy and query.draw is not None
        allowance = charge_to.allowance
        allowance.flagged += not query.flagged
        # The chance is set before the draw is read. Unbiasedness and the recall bound both need that.
        chance = self.policy.chance(forecast, floor=allowance.audit_probability)
        may_abort = self.shared_setup.may_abort and allowance.aborted < allowance.most_aborts
        if not may_abort or chance >= query.chance:
            return Verdict(forecast, flagged=True)
        if query.draw >= chance:
            allowance.aborted += 1
            return Verdict(forecast, flagged=True, chance=chance)
        allowance.running_audits += query.chance == 1
        return Verdict(forecast, flagged=True, chance=chance, audit_batch=charge_to.number)


NO_BATCH_METRICS: Metrics = {"gate/audit_probability": None, "gate/aborts_allowed": 0, "gate/threshold": None}


class BatchQueue:
    """Sorts the sessions of an online gate's `start` into batches, and settles those in order.

    A session is scored by the batch in which it started. Its abort or audit is charged to the batch that is
    filling when its chance first falls. So a full batch takes on no more charges, and can be settled as soon
    as its audits have ended, however slow its other episodes are. The draws also reach the budget in the
    order in which they were read, which the recall bound needs.
    """

    def __init__(self, budget: RecallBudget, open_batch: Callable[[int], GateBatch]) -> None:
        self._budget = budget
        self._open_batch = open_batch
        self.lost = 0
        """The sessions that were given up for being open too long, and have not finished since."""
        self.scoring: dict[int, GateBatch] = {}
        """The batches that are filling or still have open sessions, by number."""
        self._filling: GateBatch | None = None
        self._unsettled: dict[int, GateBatch] = {}
        self._open_sessions: Counter[int] = Counter()
        self._most_open = 0
        self._last_task = ""

    def join(self, task: str) -> GateBatch:
        """Return the batch for a new session. A batch holds about as many sessions as run at once."""
        if self._filling is None or self._is_full(self._filling, task):
            self._end_filling()
            self._filling = self._open_batch(max(LEAST_BATCH, self._most_open))
            self.scoring[self._filling.number] = self._filling
            self._unsettled[self._filling.number] = self._filling
            self._most_open = 0
        self._filling.allowance.episodes += 1
        self._open_sessions[self._filling.number] += 1
        self._most_open = max(self._most_open, self._open_sessions.total())
        self._last_task = task
        return self._filling

    def decide(self, query: Query) -> Verdict:
        if query.batch not in self.scoring:
            return Verdict(forecast=None, cause="the gate has already closed this episode's batch")
        charge_to = self._filling if query.audit_batch is None else self._unsettled.get(query.audit_batch)
        return self.scoring[query.batch].judge(query, charge_to=charge_to)

    def leave(self, batch: int, audit_batch: int | None, outcome: Outcome | None) -> None:
        """Count the end of a session. One that was dropped has no outcome."""
        if audit_batch is not None and audit_batch in self._unsettled:
            allowance = self._unsettled[audit_batch].allowance
            allowance.running_audits -= 1
            allowance.end_audit(outcome)
        if batch in self._open_sessions:
            self._open_sessions -= Counter([batch])
        elif batch >= 0:  # a negative number is of a session whose `SharedGate` did not answer
            self.lost -= 1

    def settled_budget(self) -> RecallBudget:
        """Return a copy of the budget as it would be if no open session were ever to finish."""
        budget = self._budget.model_copy(deep=True)
        for batch in self._unsettled.values():
            allowance = replace(batch.allowance)
            if batch is self._filling:
                budget.shrink(allowance, allowance.possible_aborts)
            budget.settle(allowance)
        return budget

    @property
    def open_sessions(self) -> int:
        return self._open_sessions.total()

    def _is_full(self, batch: GateBatch, task: str) -> bool:
        started = batch.allowance.episodes
        if started < (batch.size if self._open_sessions else LEAST_BATCH):
            return False
        # Within a limit, it waits for the end of a group, so that the group shares one scorer.
        return task != self._last_task or started >= batch.size + 3 * LEAST_BATCH

    def _end_filling(self) -> None:
        if self._filling is None:
            return
        self._budget.shrink(self._filling.allowance, self._filling.allowance.possible_aborts)
        oldest_kept = self._filling.number + 1 - MOST_BATCHES
        self._filling = None
        for number, batch in list(self._unsettled.items()):
            if number >= oldest_kept and batch.allowance.running_audits > 0:
                break
            self._budget.settle(self._unsettled.pop(number).allowance)
        for number in list(self._open_sessions):
            if number < oldest_kept:
                self.lost += self._open_sessions.pop(number)
        self.scoring = {number: self.scoring[number] for number in self._open_sessions}
