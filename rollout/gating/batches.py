"""Judges episodes in batches, each with one policy and its own allowance of aborts."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from .answers import Answers
from .budget import Allowance, RecallBudget
from .draws import UsedNames
from .outcome import Outcome
from .policy import Policy, group_discount, threshold_flagging, threshold_losing
from .session import Decider, Session, warn_once
from .state import DEFAULT_GROUP_SIZE, GateState
from .types import Forecast, Metrics, Query, SessionSetup, Verdict
from .window import LEAST_TO_FIT

LEAST_BATCH = 16
MOST_BATCHES = 32
"""A session that is still open after this many later batches counts as lost, and its audit as a success."""

NO_BATCH_METRICS: Metrics = {
    "gate/audit_probability": None,
    "gate/aborts_allowed": 0,
    "gate/threshold": None,
    "gate/probe_layer": None,
}

_NOT_WANTED = (
    "A group was started after `wants` had said no to it. The groups that ran stand for it already, so its "
    "advantages are 0. After a no, draw the next task"
)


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
    answers: Answers = field(default_factory=Answers)
    least_chance: float = 0.0
    """The floor under a group's chance of running times an episode's chance of going on."""
    earlier_visit: int | None = None
    """The highest visit that the gate had seen when it opened the batch."""
    serial: int = 0
    """With the index of a part, this keeps the draws of one batch's repeats apart from another's."""
    index: int = 0
    _names: UsedNames = field(init=False)
    _started: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self._names = UsedNames(self.earlier_visit)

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
        Give each part to one process only, since a second copy would spend its aborts again.
        """
        most_aborts = self.allowance.most_aborts
        if not self.unlimited:
            most_aborts = len(range(index, int(most_aborts), parts))
        tasks = None if tasks is None else list(map(str, tasks))
        policy = self.policy
        if policy and policy.history and tasks is not None:
            policy = replace(policy, history=policy.history.only(tasks))
        answers = self.answers if tasks is None else self.answers.only(tasks)
        allowance = Allowance(self.audit_probability, most_aborts)
        return replace(self, policy=policy, answers=answers, allowance=allowance, index=index)

    def start(self, task: str, visit: int, sample: int) -> Session:
        """Begin an episode in this process. After `finish`, take its `example()` to `Gate.close_batch`."""
        setup = self.setup(task, visit)
        self._started += 1
        _, is_new = self._names.use(str(task), int(visit), int(sample))
        if not is_new:
            setup = replace(setup, repeat=(self.serial, self.index, self._started))
        return Session(self, setup, task, visit, sample)

    def setup(self, task: str, visit: int | None) -> SessionSetup:
        """Return what a session must know. It holds what the task's history says before the first turn."""
        setup = self.shared_setup
        weight = self.answers.of(str(task), visit)
        if weight == 0:
            warn_once(_NOT_WANTED)
        if weight is not None:
            setup = replace(setup, group_weight=weight)
        if not (self.policy and self.forecasts_are_baselines):
            return setup
        past = self.policy.past(str(task), setup.default_group - 1 if visit is None else visit)
        return replace(setup, start_forecast=self.policy.forecaster.start_forecast(past))

    def decide(self, queries: list[Query]) -> list[Verdict]:
        return [self.judge(query, charge_to=self) for query in queries]

    def judge(self, query: Query, *, charge_to: "GateBatch | None") -> Verdict:
        """Forecast by this batch's policy, and count any abort or audit in the allowance of `charge_to`."""
        assert self.policy
        forecaster = self.policy.forecaster
        checkpoint = query.checkpoint
        lack = forecaster.lacks(checkpoint)
        if lack:
            return Verdict(forecast=None, cause=f"the gate needs {lack}")
        past = self.policy.past(query.task, query.history_before)
        forecast = forecaster.forecast(checkpoint, past, query.earlier_scores, query.memory)
        if math.isnan(forecast.score):
            return Verdict(forecast=None, cause="the score is not a number")
        if self.policy.gradual and query.group_weight > 1:
            forecast = forecast._replace(
                priority=forecast.priority - float(group_discount(query.group_weight))
            )
        # A flag ignores the allowance, which depends on how other episodes went. Unbiasedness needs that.
        flagged = self.policy.flags(forecast, checkpoint.turn)
        if not flagged or query.draw is None:
            return Verdict(forecast, flagged)
        verdict = self._lower_chance(query, forecast, charge_to) if charge_to else Verdict(forecast, flagged)
        if query.chance == 1 or verdict.chance <= query.draw:  # only a new flag or an abort is explained
            verdict = verdict._replace(cause=forecaster.cause(checkpoint, past, forecast.memory))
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
            "gate/probe_layer": policy.forecaster.layer,
        }

    def _lower_chance(self, query: Query, forecast: Forecast, charge_to: "GateBatch") -> Verdict:
        assert self.policy and query.draw is not None
        allowance = charge_to.allowance
        allowance.flagged += not query.flagged
        # The chance is set before the draw is read. Unbiasedness and the recall bound both need that.
        floor = max(allowance.audit_probability, min(1.0, self.least_chance * query.group_weight))
        chance = self.policy.chance(forecast, floor=floor)
        may_abort = self.shared_setup.may_abort and allowance.aborted < allowance.most_aborts
        if not may_abort or chance >= query.chance:
            return Verdict(forecast, flagged=True)
        if query.draw >= chance:
            allowance.aborted += 1
            return Verdict(forecast, flagged=True, chance=chance)
        allowance.running_audits += query.chance == 1
        return Verdict(forecast, flagged=True, chance=chance, audit_batch=charge_to.number)


def open_frozen_batch(state: GateState) -> GateBatch:
    """Return the one batch that serves a frozen gate for ever. Its recall needs no limit on aborts."""
    assert state.cascade
    settings = state.settings
    policy = Policy.of(state.cascade)
    scored = settings.mode != "off"
    may_abort = state.may_abort and settings.audit_probability < 1
    setup = SessionSetup(
        batch=0,
        seed=settings.seed,
        success_at=settings.success_at,
        success_at_is_default="success_at" not in state.given,
        scored=scored,
        may_abort=may_abort,
        layer=policy.forecaster.layer if scored else None,
        characters=policy.forecaster.characters,
        reads_text=policy.forecaster.combined is not None,
        reads_earlier_scores=policy.forecaster.priority is not None,
    )
    allowance = Allowance(settings.audit_probability, most_aborts=math.inf if may_abort else 0)
    return GateBatch(setup, policy, allowance)


def open_online_batch(state: GateState, episodes: int, concurrent: int = 1) -> GateBatch:
    """Take an allowance from the budget, and set a threshold that will spend it well."""
    settings = state.settings
    if state.accounts.episodes >= state.compare_layers_at:
        state.kept_layer = None
        state.keeps_states = True
    if state.next_visit >= state.next_default_group_at:
        state.default_group += 1
        state.next_default_group_at = state.next_visit + DEFAULT_GROUP_SIZE
    setup = SessionSetup(
        batch=state.next_batch,
        seed=settings.seed,
        success_at=settings.success_at,
        success_at_is_default="success_at" not in state.given,
        counts_partial_credit=state.counts_partial_credit,
        keep_layers=() if state.kept_layer is None else (state.kept_layer,),
        keeps_states=state.keeps_states,
        reads_text=settings.mode != "off",
        default_group=state.default_group,
    )
    state.next_batch += 1
    allowance = state.budget.allow(episodes, concurrent)
    if state.forecaster is None or not state.may_abort or allowance.audit_probability >= 1:
        state.budget.shrink(allowance, 0)
    if settings.mode == "off":
        return GateBatch(setup, policy=None, allowance=allowance, size=episodes)
    policy = online_policy(state, allowance.flag_share, gradual=settings.stopping == "gradual")
    if policy is None:
        note = f"The gate is still learning. It needs {LEAST_TO_FIT} episodes of more than one turn."
        setup = replace(setup, note=note)
        return GateBatch(setup, policy=None, allowance=allowance, size=episodes, answers=state.answers)

    forecaster = policy.forecaster
    reward_gap = abs(forecaster.success_reward - forecaster.failure_reward)
    setup = replace(
        setup,
        scored=True,
        may_abort=allowance.most_aborts > 0,
        gradual=policy.gradual,
        layer=forecaster.layer,
        reads_earlier_scores=forecaster.priority is not None,
        # Where a group's episodes end alike, all advantages are small, and the limit shrinks with them.
        skip_below=settings.skip_below * reward_gap * math.sqrt(forecaster.within_groups),
        within_groups=forecaster.within_groups,
    )
    return GateBatch(
        setup,
        policy,
        allowance,
        size=episodes,
        forecasts_are_baselines=settings.baseline == "turn" and forecaster.success_rate is not None,
        answers=state.answers,
        least_chance=settings.audit_probability,
    )


def online_policy(state: GateState, flag_share: float, *, gradual: bool) -> Policy | None:
    """Set the threshold so that it would have flagged this share of the recent successes."""
    forecaster = state.forecaster
    if forecaster is None:
        return None
    history = state.history if forecaster.combined else None
    if forecaster.collection_rule:
        return Policy(forecaster, threshold=0.0, gradual=True, history=history)
    if not forecaster.has_both_outcomes:  # nothing yet shows what an abort would risk, or what it would gain
        return Policy(forecaster, history=history)
    successes = np.reshape(state.success_priorities, (-1, 2))
    # The guarantee rests on the budget alone. So as soon as that allows an abort, what lies beyond every
    # success may be flagged, even if the successes are too few to place a threshold for so small a share.
    is_open = state.budget.guarantee == "anytime" and state.budget.allowed_losses >= 1
    least_share = 1.001 / (successes[:, 1].sum() + 1) if is_open else 0
    if not gradual or forecaster.best_threshold is None:
        threshold = threshold_flagging(max(flag_share, least_share), successes)
        return Policy(forecaster, threshold=threshold, history=history)
    floor = state.budget.audit_probability
    lost_share = max(flag_share * (1 - min(floor, 0.5)), least_share)
    threshold = threshold_losing(lost_share, successes, floor=floor, lowest=forecaster.best_threshold)
    return Policy(forecaster, threshold=threshold, gradual=True, history=history)


class BatchQueue:
    """Sorts the sessions of an online gate's `start` into batches, and settles those in order.

    A session is scored by the batch in which it started. Its abort or audit is charged to the batch that is
    filling when its chance first falls. So a full batch takes on no more charges, and can be settled as soon
    as its audits have ended, however slow its other episodes are. The draws also reach the budget in the
    order in which they were read, which the recall bound needs.
    """

    def __init__(self, state: GateState) -> None:
        self._state = state
        self._budget = state.budget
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
            self._filling = open_online_batch(self._state, max(LEAST_BATCH, self._most_open))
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
