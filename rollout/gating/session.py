"""Follows one episode: asks its batch after each turn, and stops the episode when its draw says so.

An episode has one random draw, uniform between 0 and 1. Its chance of going on starts at 1 and can only
fall, and it is aborted as soon as the chance is no longer above the draw. The chance is therefore exactly the
probability of having come that far, which is what `outcome` divides by. A session lives in the process that
runs its episode, and the batch that it asks may live in another.
"""

import logging
import math
import os
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from .draws import REMEMBERED_GROUPS, Draws, draws_of
from .examples import Example
from .outcome import Outcome, checked_reward, checked_success, is_all_or_nothing
from .transcript import Transcript
from .types import Checkpoint, Decision, Messages, Query, SessionSetup, Signal, Verdict

log = logging.getLogger(__name__)
warn_once = lru_cache(maxsize=64)(log.warning)


class Decider(ABC):
    """Answers the queries of sessions, in this process or from another."""

    @abstractmethod
    def decide(self, queries: list[Query]) -> list[Verdict]: ...

    async def adecide(self, query: Query) -> Verdict:
        return self.decide([query])[0]


class DroppedSession(NamedTuple):
    batch: int
    audit_batch: int | None


class Admission(NamedTuple):
    """A gate's answer to an episode that starts."""

    setup: SessionSetup
    visit: int
    sample: int


class SessionSource(Decider):
    """A gate that puts each session into a batch by itself, and learns from it when it finishes."""

    def __init__(self) -> None:
        # A destructor may neither take a lock nor call Ray, so it leaves its session here to be counted.
        self.dropped: deque[DroppedSession] = deque()
        self._process = os.getpid()
        self._asked: deque[int] = deque(maxlen=REMEMBERED_GROUPS)
        """The hashes of the tasks that `wants` has lately been asked about."""

    def wants(self, task: str, visit: int) -> bool:
        """Before a group starts, ask whether it is worth running. If not, draw the next task.

        The gate [passes over](advantages.md#choosing-tasks) most groups of tasks whose rewards are nearly
        always the same. After a yes, give the same `task` and `visit` to `start`. The group's advantages
        then carry 1 over the chance of that yes, so the gradient stays unbiased. Give each group that you ask
        about a new `visit`, since the same pair always gets the same answer.

        The answer is always yes for a task that the gate has not seen, in shadow mode, with `choose_tasks`
        off, and from a gate that is frozen or aimed at collection.
        """
        self._check_process()
        self._asked.append(hash(str(task)))
        return self.weigh_group(str(task), int(visit)) > 0

    def start(
        self, task: str, visit: int | None = None, sample: int | None = None, *, seed: int | None = None
    ) -> "Session":
        """Begin an episode of `task`, and return its `Session`.

        - `visit` is the number of the episode's group (the rollouts of one task that are compared with each
          other), and must rise over time. It keeps a group out of
          [its own task's history](scorers.md#a-tasks-history).
        - `sample` is the episode's number in its group. By default, it is the order in which they start.

        Each episode gets a fresh random draw, which chooses between abort and audit. To give two runs the
        same draws, pass both numbers, or give the gate a `seed`. Gates that share a group between processes
        then need different samples or seeds. `seed` here replaces the gate's.
        """
        self._check_process()
        task = str(task)
        grouped = visit is not None
        if not grouped and self.needs_visit(task):
            raise ValueError(
                "give `start` the visit that you gave to `wants`, or the gradient will be biased"
            )
        setup, visit, sample = self.admit(
            task, None if visit is None else int(visit), None if sample is None else int(sample)
        )
        if seed is not None:
            setup = replace(setup, seed=seed, entropy=())
        return Session(self, setup, task, visit, sample, report_to=self, grouped=grouped)

    def needs_visit(self, task: str) -> bool:
        """Return whether `wants` has lately been asked about the task, so `start` must be told the group."""
        return hash(task) in self._asked

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "this gate is a copy that a fork made, so the original would never see its episodes. Make "
                "a gate inside each process, use a SharedGate on Ray, or send each process a part of a batch"
            )

    @abstractmethod
    def weigh_group(self, task: str, visit: int) -> float:
        """Decide whether a group runs, and return 1 over its chance of that, or 0 if it does not."""

    @abstractmethod
    def admit(self, task: str, visit: int | None, sample: int | None) -> Admission:
        """Put a new episode into a batch, and give it any number that its caller did not."""

    @abstractmethod
    def observe(self, example: Example) -> None:
        """Learn from an episode that `admit` took in."""


class _Point(NamedTuple):
    """What the gate had said of an episode after some number of turns."""

    forecast: float
    variance: float
    chance: float


class Session:
    """One episode, made by `Gate.start`. Call `check` between turns, and `finish` at the end.

    A session that is never finished is counted in `episodes/lost`. The gate learns nothing from it.
    """

    def __init__(
        self,
        decider: Decider,
        setup: SessionSetup,
        task: str,
        visit: int,
        sample: int,
        *,
        report_to: SessionSource | None = None,
        grouped: bool = True,
    ) -> None:
        """Without `report_to`, the caller takes the episode to the gate, as an `example`."""
        self.outcome: Outcome | None = None
        self._report_to = report_to
        self._decider = decider
        self.setup = setup
        self._audit_batch: int | None = None
        self.task = str(task)
        self.visit = int(visit)
        self.sample = int(sample)
        self._group = self.visit if grouped else setup.default_group
        # A real group may lie across two default groups, so the earlier one is hidden too.
        self._history_before = self.visit if grouped else setup.default_group - 1
        self._transcript = Transcript(characters=setup.characters, reads_text=setup.reads_text)
        self._decisions: dict[int, Decision] = {}
        self._awaited: list[int] = []
        """The turns whose answers are on their way."""
        self._abort: Decision | None = None
        self._chance = 1.0
        self._memory = 0.0
        self._flag_turn: int | None = None
        self._predicted_reward: float | None = None
        self._highest_priority: float | None = None
        forecast, variance = setup.start_forecast or (0.0, 0.0)
        self._points = [_Point(forecast, variance, chance=1.0)]

    def __del__(self) -> None:
        if self._report_to and self.outcome is None:
            self._report_to.dropped.append(DroppedSession(self.setup.batch, self._audit_batch))

    @property
    def may_stop(self) -> bool:
        """Whether the next check could abort. If not, the next reply can start before `acheck` returns."""
        return self.setup.may_abort and self._chance_may_fall

    @property
    def peak(self) -> float | None:
        """The highest priority so far, which is what the threshold is compared with."""
        return self._highest_priority

    @property
    def scores(self) -> list[float | None]:
        """The score after each turn, up to the last that was checked."""
        turns = range(1, max(self._decisions, default=0) + 1)
        return [self._decisions[turn].score if turn in self._decisions else None for turn in turns]

    def check(self, messages: Messages, **signals: Signal) -> Decision:
        """Decide whether the episode goes on. Call it wherever another reply would follow, even after a flag.

        `messages` is the episode so far, [in any API's shape](messages.md#shapes), or as one string that
        grows. It may be [trimmed or summarised](messages.md#histories-that-change). A gate that was fitted on
        messages does not score a string, nor the other way round. Set `is_error` on a tool's message if its
        text does not read as an error.

        Every assistant message counts as a turn, so mark few-shot examples with `is_demo`. Asking again about
        the same turn gives the same answer, so retries are safe.

        The `signals` are optional, and describe the last turn:

        - `tokens`: how many it generated. Without this, the gate counts `logprobs`, then tries the reply's
          `usage.completion_tokens`, and then counts characters.
        - `logprobs`: one for each generated token.
        - `activation`: a hidden state as a flat array, or a dict of them by layer number.
        - `error`, `malformed`, `context_tokens`: these replace what the gate would guess from the messages.
        - Any other name: a number of your own, such as a critic's value. A cascade made from
          [a table of scores](calibration.md#from-a-table-of-scores) needs `score`.

        The gate uses the signals that it was fitted with, so pass the same ones at every turn. If one is
        missing or not finite, the episode runs on, `reason` names the signal, and `gate/unanswered` counts
        it.
        """
        return self._answer(self._prepare(messages, signals))

    async def acheck(self, messages: Messages, **signals: Signal) -> Decision:
        """The async form of `check`, which does not block the event loop on a `SharedGate`.

        Await it before the next check and before `finish`, which raise `RuntimeError` otherwise.
        """
        return await self._aanswer(self._prepare(messages, signals))

    def add(self, reply: object, /, *observations: object, **signals: Signal) -> Decision:
        """Take one new turn, and decide as `check` does. It suits a loop that compacts or trims its history.

        `reply` is what the model said, and the `observations` are what answered it, as messages or as
        whatever a tool returned. Before the first turn, give the prompt to `check`. Give the last reply to
        `finish`. Each call is a turn, so do not repeat one. `aadd` is the async form.
        """
        return self._answer(self._prepare_turn(reply, observations, signals))

    async def aadd(self, reply: object, /, *observations: object, **signals: Signal) -> Decision:
        return await self._aanswer(self._prepare_turn(reply, observations, signals))

    def finish(
        self,
        reward: float | None,
        messages: Messages | None = None,
        *,
        success: bool | None = None,
        **signals: Signal,
    ) -> Outcome:
        """End the episode, let the gate learn from it, and return its `Outcome`.

        Pass the final `messages` and `signals`, as for `check`. After an abort or an error, pass None as the
        reward: an error is never a reward of 0. Any reward that comes after an abort is ignored.

        `success` says whether the episode solved its task. Pass it if the reward is shaped, as with a bonus
        for the format. Without it, a success is a reward of at least `success_at`. If you have not set that
        either, a reward between 0 and 1 counts as [part of a success](#partial-credit).
        """
        if self.outcome:
            return self.outcome
        reward = None if reward is None or self._abort else checked_reward(reward)
        success = None if reward is None else checked_success(success)
        if reward is not None:
            self._check_answered()
        # In plain text, anything added after an abort would be taken for one more turn.
        if messages is not None and not (self._abort and isinstance(messages, str)):
            self._transcript.read(messages, signals, final=True)
        elif reward is not None:
            self._transcript.read_unseen_reply(signals)
        if reward is not None and success is None:
            self._say_if_success_is_guessed(reward)
        return self._end(reward, success)

    def replay_turn(self, logged: Example) -> Outcome | None:
        """Run the next turn of a logged episode, whose messages have been read already.

        The gate is asked as by `check`. After an abort or the last turn, this finishes the session and
        returns its outcome.
        """
        self._check_open()
        index = len(self._transcript.tokens)
        self._transcript.tokens.append(logged.tokens[index])
        self._transcript.prefilled.append(logged.prefilled[index])
        self._transcript.counted = logged.outcome.counted
        if index + 1 == len(logged.tokens):
            return self._end(logged.outcome.reward, logged.outcome.success)
        self._transcript.checkpoints.append(logged.checkpoints[index])
        decision = self._answer(self._question(index + 1))
        return self._end(reward=None, success=None) if decision.stop else None

    def _end(self, reward: float | None, success: bool | None) -> Outcome:
        self.outcome = self.if_it_ended(reward, success)
        if self._report_to:
            self._report_to.observe(self.example())
        return self.outcome

    def if_it_ended(self, reward: float | None, success: bool | None = None) -> Outcome:
        """Return the outcome that the episode would have if it ended now with this reward."""
        setup = self.setup
        flagged = self._flag_turn is not None
        by_turn = setup.start_forecast or (setup.gradual and flagged)
        points = self._points if by_turn else []
        outcome = Outcome(
            task=self.task,
            turns=len(self._transcript.tokens),
            reward=None,
            success=None,
            aborted=self._abort is not None,
            flag_turn=self._flag_turn,
            audit_probability=self._chance if flagged else None,
            predicted_reward=self._predicted_reward,
            tokens=sum(self._transcript.tokens),
            counted=self._transcript.counted,
            rule=setup.batch,
            forecasts=[point.forecast for point in points],
            variances=[point.variance for point in points] if setup.start_forecast else (),
            chances=[point.chance for point in points],
            skip_below=setup.skip_below,
            skip_draw=self._draws.skip if setup.skip_below else 0.0,
            within_groups=setup.within_groups,
            group_weight=setup.group_weight,
            counts_partial_credit=setup.counts_partial_credit,
        )
        return outcome if reward is None else outcome.with_reward(reward, setup.success_at, success)

    def example(self) -> Example:
        """After `finish`, return what the gate learns from the episode, for `Gate.close_batch`.

        It can be pickled, and its `with_reward(reward, success_at, success=None)` adds a reward that comes
        late.
        """
        if self.outcome is None:
            raise RuntimeError("finish the session before you ask for its example")
        return Example(
            outcome=self.outcome,
            unit=self.task,
            tokens=self._transcript.tokens,
            prefilled=self._transcript.prefilled,
            checkpoints=[each for each in self._transcript.checkpoints if each.turn in self._decisions],
            scores=self.scores if self.setup.scored else [],
            group=self._group,
            history_before=self._history_before,
            highest_priority=self._highest_priority,
            audit_batch=self._audit_batch,
            draw=None if self._flag_turn is None else self._draws.audit,
        )

    @cached_property
    def _draws(self) -> Draws:
        repeat = self.setup.repeat + self.setup.entropy
        return draws_of(self.setup.seed, self.task, self.visit, self.sample, repeat)

    @property
    def _chance_may_fall(self) -> bool:
        return self.setup.gradual or self._flag_turn is None

    @property
    def _lost_its_draw(self) -> bool:
        return self._flag_turn is not None and self._draws.audit >= self._chance

    def _say_if_success_is_guessed(self, reward: float) -> None:
        """Only the caller knows whether such a reward is partial credit, or a success less a penalty."""
        setup = self.setup
        if setup.success_at_is_default and not setup.counts_partial_credit and not is_all_or_nothing(reward):
            warn_once(
                "Some rewards are neither 0 nor 1, so the gate cannot tell which episodes succeeded. It "
                "protects those with a reward of at least 1. Say what a success is with "
                "finish(reward, success=...), or with Gate(success_at=...)"
            )

    def _prepare(self, messages: Messages, signals: dict[str, Signal]) -> Query | Decision:
        self._check_open()
        return self._question(self._transcript.read(messages, signals))

    def _prepare_turn(
        self, reply: object, observations: tuple[object, ...], signals: dict[str, Signal]
    ) -> Query | Decision:
        self._check_open()
        self._check_answered()
        return self._question(self._transcript.add(reply, observations, signals))

    def _check_open(self) -> None:
        if self.outcome:
            raise RuntimeError("this session is finished; start another for the next episode")

    def _check_answered(self, retried_turn: int | None = None) -> None:
        """A forecast that counted only if it came in time would depend on what followed, and be a bias."""
        if any(turn != retried_turn for turn in self._awaited):
            raise RuntimeError("an earlier `acheck` has not returned; await it first")

    def _question(self, turn: int) -> Query | Decision:
        """Return the question for the batch about a turn that has been read, or the answer if it is known."""
        if self._abort and self._decisions.get(turn, self._abort).stop:
            return self._abort
        if turn in self._decisions:
            return self._decisions[turn]
        if not turn or turn < len(self._transcript.tokens):
            return self._no_decision("There is no new reply to score.")
        self._check_answered(retried_turn=turn)
        if not self.setup.scored:
            return self._record(turn, score=None, reason=self.setup.note)
        checkpoint = self._transcript.checkpoints[-1]
        if len(checkpoint.activations) > 1:  # the other layers are kept for fitting, and need not travel
            wanted = {key: state for key, state in checkpoint.activations.items() if key == self.setup.layer}
            checkpoint = checkpoint._replace(activations=wanted)
        return self._query(checkpoint)

    def _query(self, checkpoint: Checkpoint) -> Query:
        earlier_scores = []
        if self.setup.reads_earlier_scores:
            earlier_scores = [math.nan if score is None else score for score in self.scores]
            earlier_scores += [math.nan] * (checkpoint.turn - 1 - len(earlier_scores))
        return Query(
            batch=self.setup.batch,
            checkpoint=checkpoint,
            task=self.task,
            history_before=self._history_before,
            earlier_scores=earlier_scores,
            memory=self._memory,
            flagged=self._flag_turn is not None,
            chance=self._chance,
            draw=self._draws.audit if self._chance_may_fall else None,
            audit_batch=self._audit_batch,
            group_weight=self.setup.group_weight,
        )

    def _answer(self, prepared: Query | Decision) -> Decision:
        if isinstance(prepared, Decision):
            return prepared
        return self._decide(prepared.checkpoint, self._decider.decide([prepared])[0])

    async def _aanswer(self, prepared: Query | Decision) -> Decision:
        if isinstance(prepared, Decision):
            return prepared
        self._awaited.append(prepared.checkpoint.turn)
        try:
            verdict = await self._decider.adecide(prepared)
        finally:
            self._awaited.remove(prepared.checkpoint.turn)
        return self._decide(prepared.checkpoint, verdict)

    def _decide(self, checkpoint: Checkpoint, verdict: Verdict) -> Decision:
        turn = checkpoint.turn
        if turn in self._decisions:  # a retry overtook this call
            return self._decisions[turn]
        if verdict.forecast is None:
            warn_once("An episode runs on without a score, since %s", verdict.cause)
            return self._record(
                turn, score=None, reason=f"It runs on without a score, since {verdict.cause}."
            )
        self._memory = verdict.forecast.memory
        if not self.outcome and not self._abort:
            if self._audit_batch is None:
                self._audit_batch = verdict.audit_batch
            self._apply(turn, verdict)
        return self._record(turn, score=verdict.forecast.score, reason=self._explain(checkpoint, verdict))

    def _apply(self, turn: int, verdict: Verdict) -> None:
        """Lower the chance of going on as the verdict says, and note the forecast for the advantages."""
        forecast = verdict.forecast
        assert forecast
        if self._highest_priority is None or forecast.priority > self._highest_priority:
            self._highest_priority = forecast.priority
        first_flag = verdict.flagged and self._flag_turn is None
        falls = verdict.flagged and self._chance_may_fall and verdict.chance < self._chance
        if first_flag:
            self._flag_turn = turn
            self._predicted_reward = forecast.reward
        if falls:
            self._chance = verdict.chance
        while len(self._points) <= turn:  # a turn with nothing new repeats the point before it
            self._points.append(self._points[-1])
        if self.setup.start_forecast or first_flag or falls:
            self._points[turn] = _Point(forecast.reward, forecast.variance, self._chance)

    def _explain(self, checkpoint: Checkpoint, verdict: Verdict) -> str:
        assert verdict.forecast
        if self._lost_its_draw:
            action = "Aborted"
        elif self._flag_turn is None:
            action = "It goes on"
        elif self._chance < 1:
            action = f"Flagged at turn {self._flag_turn}, it runs on as an audit"
        else:
            action = (
                f"Flagged at turn {self._flag_turn}, it runs on since the gate is not allowed to abort it now"
            )
        unit = "characters" if checkpoint.characters else "tokens"
        when = f"after turn {checkpoint.turn} and {checkpoint.tokens:,} {unit}"
        cause = f"; {verdict.cause}" if verdict.cause else ""
        return f"{action}: {when}, its failure score is {verdict.forecast.score:.2f}{cause}."

    def _record(self, turn: int, *, score: float | None, reason: str) -> Decision:
        decision = Decision(
            stop=self._lost_its_draw,
            flagged=self._flag_turn is not None,
            score=score,
            reason=reason,
            counted=self._transcript.counted,
        )
        self._decisions[turn] = decision
        if decision.stop and not self._abort:
            self._abort = decision
        return decision

    def _no_decision(self, reason: str) -> Decision:
        return Decision(
            stop=False, flagged=False, score=None, reason=reason, counted=self._transcript.counted
        )
