"""The episode loop: generate a reply, step the environment, ask the gate, and return one record.

It knows nothing of Ray, so a worker, verl's agent loop and a plain test can all call it.
"""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ...envs import GymSuite, Suite, ToolSuite, hosting
from ...envs.contract import Answer
from ...envs.grammar import Constraint, reply_grammar
from ..config import LimitsConfig
from ..engines import Engine, Generation, Request
from ..gating.outcome import Outcome, is_all_or_nothing, is_success
from ..gating.session import Session, warn_once
from ..gating.types import Message, SessionSetup
from ..types import (
    NO_OUTCOME,
    TERMINATED,
    VALIDATION,
    Episode,
    EpisodeSpec,
    StopReason,
    Turn,
    TurnStatus,
    gate_messages,
)
from .async_env import CLOSE_SECONDS, AsyncEnv
from .chat import Chat
from .dialogue import Dialogue
from .tool_chat import ToolChat, ToolDialogue

if TYPE_CHECKING:
    from .judge import Judge

log = logging.getLogger(__name__)

_SUCCESS_WITHOUT_REWARD = (
    "Episodes with no reward count as successes, since their info['success'] says so. If that key is about "
    "one action, and not the episode, rename it."
)
_SUCCESS_BY_DEFAULT = (
    "Episodes that run into a limit with no reward count as successes, since env.success_reward is %g. If "
    "they are not, have the environment say so in info['success']."
)
_SUCCESS_IS_GUESSED = (
    "Some rewards are neither 0 nor 1, so it is not known which episodes succeeded, and those with a reward "
    "of at least 1 are counted. Set env.success_reward, or give `success` in the environment's info or in "
    "what the reward function returns."
)


class SessionStarter(Protocol):
    """The way to the scorer of a batch, such as a `ScorerClient`."""

    def start(self, setup: SessionSetup, task: str, visit: int, sample: int) -> Session: ...


@dataclass(frozen=True)
class Gating:
    """How a collection gates its episodes. By default, it neither scores them nor records hidden states."""

    scorer: SessionStarter | None = None
    setup: SessionSetup | None = None
    """The setup of an episode whose spec brings none."""
    judge: "Judge | None" = None
    every_tokens: int | None = None
    """A reply pauses for the gate after each so many tokens."""
    errors_by_status: bool = False
    """Whether the scorer was fitted on errors as `Turn.signals` gives them under this name."""


async def run_episode(
    spec: EpisodeSpec,
    suite: Suite,
    chat: Chat,
    engine: Engine,
    limits: LimitsConfig,
    gating: Gating | None = None,
    *,
    timeout: float | None = None,
    constrain: Constraint = "none",
    close_timeout: float = CLOSE_SECONDS,
) -> Episode:
    """Run one episode. It always returns a record: an error or a cancellation becomes its stop reason."""
    started = time.monotonic()
    if gating is None or spec.phase == VALIDATION:
        gate = _EpisodeGate(spec, Gating(), setup=None)
    else:
        gate = _EpisodeGate(spec, gating, setup=spec.setup or gating.setup)
    loop = _EpisodeLoop(
        spec, suite=suite, chat=chat, engine=engine, limits=limits, gate=gate, constrain=constrain
    )
    deadline = asyncio.timeout(timeout)
    task = asyncio.current_task()
    error = None
    try:
        async with deadline:
            reason = await loop.run()
            await gate.settle()
    except BaseException as cause:  # a user's parser or engine may raise anything, `CancelledError` included
        if task and asyncio.current_task(task.get_loop()) is not task:
            raise  # Python is closing this coroutine, which may await nothing more
        if isinstance(cause, asyncio.CancelledError) and task and task.cancelling():
            reason = StopReason.CANCELLED
        else:
            reason = StopReason.ERROR
            error = f"not finished after {timeout:g} s" if deadline.expired() else hosting.describe(cause)
    engine.release(spec.episode_id)
    gate.release()
    closed = await loop.env.close(close_timeout, deadline.expired())
    return loop.record(reason, error=error, close_failed=not closed, seconds=time.monotonic() - started)


class _EpisodeGate:
    """One episode's dealings with the scorer and the judge. An episode that is not scored has no session."""

    def __init__(self, spec: EpisodeSpec, gating: Gating, setup: SessionSetup | None) -> None:
        self._spec = spec
        self._gating = gating
        self.every_tokens = gating.every_tokens
        self.group_weight = setup.group_weight if setup else 1.0
        self.counts_partial_credit = setup is not None and setup.counts_partial_credit
        self.keeps_activations = bool(setup and setup.keep_layers)
        self.layers: tuple[int, ...] = ()
        """The hidden states to ask the engine for."""
        if setup and setup.keep_layers:
            self.layers = tuple(setup.keep_layers)
        elif setup and setup.layer is not None:
            self.layers = (setup.layer,)
        self.session: Session | None = None
        if gating.scorer and setup and setup.scored:
            # The audit draw follows from the episode's seed, as all its other randomness does.
            setup = replace(setup, seed=spec.seed)
            self.session = gating.scorer.start(setup, spec.task, spec.visit, spec.sample)
        self.messages: list[Message] = []
        self.seconds: list[float] = []
        """How long each score took to arrive."""
        self.judge_tokens = 0
        self.judge_seconds = 0.0
        self._pending: asyncio.Task[bool] | None = None

    async def aborts_after(self, turn: Turn, activations: np.ndarray | None) -> bool:
        """Ask about the model call just made, and wait only for an answer that could end the episode."""
        if self.session is None:
            return False
        await self.settle()
        asking = self._ask(self.session, turn, activations, since=time.monotonic())
        if self.session.may_stop:
            return await asking
        self._pending = asyncio.create_task(asking)
        return False

    async def settle(self) -> None:
        """Take in the outstanding answer, if there is one."""
        if self._pending is not None:
            await self._pending
            self._pending = None

    def release(self) -> None:
        if self._pending:
            self._pending.cancel()
        if self._gating.judge:
            self._gating.judge.release(self._spec.episode_id)

    async def _ask(self, session: Session, turn: Turn, activations: np.ndarray | None, since: float) -> bool:
        self.messages += turn.messages()
        signals = turn.signals(self._gating.errors_by_status)
        if activations is not None and session.setup.layer is not None:
            signals["activation"] = dict(zip(self.layers, activations, strict=True))
        if self._gating.judge:
            signals["judge"] = await self._ask_judge(self._gating.judge)
        decision = await session.acheck(self.messages, **signals)
        self.seconds.append(time.monotonic() - since)
        return decision.stop

    async def _ask_judge(self, judge: "Judge") -> float:
        try:
            reading = await judge.read(self._spec.episode_id, self.messages)
        except Exception as error:
            log.warning("The judge failed, so the episode runs on: %r", error)
            return math.nan
        self.judge_tokens += reading.tokens
        self.judge_seconds += reading.seconds
        return reading.logit


class _EpisodeLoop:
    """An episode in progress. What it has gathered survives an error in `run`, for the record."""

    def __init__(
        self,
        spec: EpisodeSpec,
        *,
        suite: Suite,
        chat: Chat,
        engine: Engine,
        limits: LimitsConfig,
        gate: _EpisodeGate,
        constrain: Constraint,
    ) -> None:
        self.spec = spec
        self.suite = suite
        self.chat = chat
        self.engine = engine
        self.limits = limits
        self.gate = gate
        self.constrain = constrain
        self.env = AsyncEnv(suite)
        if isinstance(suite, ToolSuite) and isinstance(chat, ToolChat):
            self.dialogue = ToolDialogue(suite, chat, self.env)
        else:
            self.dialogue = Dialogue(suite, chat, self.env, constrain != "none")
        self.unit: str | None = None
        self.first_observation = ""
        self.offered_actions: tuple[str, ...] | None = None
        self.reported_success: bool | None = None
        """The environment's latest `info["success"]`, which overrules the reward."""
        self.token_ids: list[int] = []
        self.steps: list[Turn] = []
        self.activations: list[np.ndarray] = []
        self.observer_tokens = 0
        self.observer_seconds = 0.0

    async def run(self) -> StopReason:
        context = await self._reset()
        sampling = self.spec.sampling_stream()
        turns = 0
        retries = 0
        while True:
            prompt = self.token_ids + context
            request = self._request(prompt, seed=int(sampling.integers(2**63)))
            generation, answer = await self._call(request, prompt, retry=retries > 0)
            while generation.paused:
                if await self.gate.aborts_after(self.steps[-1], generation.activations):
                    return StopReason.ABORTED
                request = self._continuation(request, generation, written=len(self.token_ids) - len(prompt))
                generation, answer = await self._call(request, prompt, retry=retries > 0)

            # Every other ending comes before the gate, so an episode that has just ended is never aborted.
            if answer.terminated:
                return StopReason.SUCCEEDED if self._succeeded else StopReason.FAILED
            if answer.truncated:
                return StopReason.TRUNCATED
            if self.steps[-1].wasted and retries < self.limits.retries:
                retries += 1
            else:
                retries = 0
                turns += 1
            limit = self._limit_reached(turns)
            if limit is None:
                context = self.dialogue.follow(prompt, self.token_ids[len(prompt) :], answer)
                if not self._has_room(context):
                    limit = StopReason.CONTEXT_LIMIT
            if limit is not None:
                due = await self.dialogue.last_answer()
                self.steps[-1] = replace(self.steps[-1], reward=self.steps[-1].reward + due.reward)
                if due.success is not None:
                    self.reported_success = due.success
                return limit
            if await self.gate.aborts_after(self.steps[-1], generation.activations):
                return StopReason.ABORTED

    def record(self, reason: StopReason, *, error: str | None, close_failed: bool, seconds: float) -> Episode:
        session = self.gate.session
        scores = session.scores if session else []
        outcome = self._outcome(reason)
        # Only an online gate's batch gives an episode a setup, and it fits only on those with a reward.
        checkpoints = None
        if session and self.spec.setup and outcome.reward is not None:
            checkpoints = session.example().with_layers(()).checkpoints
        return Episode(
            spec=self.spec,
            stop_reason=reason,
            outcome=outcome,
            first_observation=self.first_observation,
            token_ids=self.token_ids,
            steps=self.steps,
            layers=self.gate.layers if self.activations else (),
            activations=np.stack(self.activations) if self.activations else None,
            scores=[math.nan if score is None else score for score in scores],
            peak=session.peak if session else None,
            gate_seconds=self.gate.seconds,
            observer_tokens=self.observer_tokens + self.gate.judge_tokens,
            observer_seconds=self.observer_seconds + self.gate.judge_seconds,
            close_failed=close_failed,
            error=error,
            seconds=seconds,
            unit=self.unit,
            messages=self.dialogue.messages,
            spinning=self.env.spinning,
            checkpoints=checkpoints,
        )

    def _outcome(self, reason: StopReason) -> Outcome:
        """Join the session's flag, forecasts and chances with the ending, which only this loop has seen."""
        if self.gate.session:
            outcome = self.gate.session.finish(None)
        else:
            outcome = Outcome(task=self.spec.task, turns=0, reward=None, success=None)
        outcome = replace(
            outcome,
            turns=len(self.steps),
            tokens=self._generated_tokens,
            counted="tokens",
            aborted=reason == StopReason.ABORTED,
            group_weight=self.gate.group_weight,
            counts_partial_credit=self.gate.counts_partial_credit and self.reported_success is None,
        )
        if reason in NO_OUTCOME:
            return outcome
        self._warn_of_doubtful_success(reason)
        return replace(outcome, reward=self._reward, success=self._succeeded)

    async def _reset(self) -> list[int]:
        """Start the environment, and return the first prompt."""
        first = await self.env.reset(self.spec.task, self.spec.env_seed)
        self.first_observation = first.observation
        self.offered_actions = first.actions
        self.unit = self.suite.unit_of(self.spec.task)
        self.gate.messages = gate_messages(first.observation, [])
        prompt = self.dialogue.begin(first)
        if not self._has_room(prompt):
            raise ValueError(
                f"the first prompt has {len(prompt)} tokens, which leaves no room for a reply "
                f"in limits.context_tokens={self.limits.context_tokens}"
            )
        return prompt

    async def _call(self, request: Request, prompt: list[int], retry: bool) -> tuple[Generation, Answer]:
        """Generate, carry out the reply to the `prompt` unless it has paused, and record the call."""
        asked = time.monotonic()
        generation = await self.engine.generate(request)
        seconds = time.monotonic() - asked
        self.token_ids = request.token_ids + generation.token_ids
        self.observer_tokens += generation.observer_tokens
        self.observer_seconds += generation.observer_seconds
        self._warn_unless_finite(generation)

        reply = self.token_ids[len(prompt) :]
        if not (generation.paused or generation.cut_off) and self.chat.stopped_in_thought(reply):
            # A line break ends an action but not the reasoning before it, so the reply goes on if it can.
            has_room = len(reply) < self.limits.reply_tokens
            generation = replace(generation, paused=has_room, cut_off=not has_room)
        if generation.paused:
            action = self.chat.read(generation.token_ids)
            status = TurnStatus.PAUSED
            answer = Answer("", None)
        else:
            action, status, answer = await self.dialogue.handle(prompt, reply, generation.cut_off)
        if answer.actions is not None:
            self.offered_actions = answer.actions
        if answer.success is not None:
            self.reported_success = answer.success

        turn = Turn(
            start=len(request.token_ids),
            logprobs=generation.logprobs,
            prefilled_tokens=generation.prefilled_tokens,
            action=action,
            observation=answer.observation,
            status=status,
            reward=answer.reward,
            retry=retry,
            seconds=seconds,
        )
        self.steps.append(turn)
        if generation.activations is not None and self.gate.keeps_activations:
            self.activations.append(generation.activations)
        return generation, answer

    def _request(self, prompt: list[int], seed: int) -> Request:
        grammar = self._grammar()
        return Request(
            episode_id=self.spec.episode_id,
            token_ids=prompt,
            max_tokens=self.limits.reply_tokens,
            stop_tokens=self.chat.enders if grammar else self.chat.stop_tokens,
            seed=seed,
            layers=self.gate.layers,
            grammar=grammar,
            pause_every=self.gate.every_tokens,
        )

    def _grammar(self) -> str | None:
        action_format = self.chat.prompt.action_format
        if self.constrain == "none":
            return None
        if self.constrain == "format":
            return reply_grammar(action_format)
        if not self.offered_actions:
            raise ValueError("sampling.constrain=actions needs a list of texts in the env's info['actions']")
        return reply_grammar(action_format, self.offered_actions)

    def _continuation(self, request: Request, generation: Generation, written: int) -> Request:
        """Return the request for the rest of a reply that has paused after `written` tokens."""
        request = replace(request, token_ids=self.token_ids)
        if generation.token_ids[-1] not in request.stop_tokens:
            return replace(request, sampled=request.sampled + len(generation.token_ids))
        # To the engine the reply has ended, at a line break inside its reasoning, so the rest is a new one.
        return replace(
            request,
            sampled=0,
            seed=request.seed ^ 1,
            max_tokens=self.limits.reply_tokens - written,
            stop_tokens=self.chat.enders,
        )

    def _has_room(self, context: list[int]) -> bool:
        """Whether a whole reply would fit after the conversation so far and this new `context`."""
        return len(self.token_ids) + len(context) + self.limits.reply_tokens <= self.limits.context_tokens

    def _limit_reached(self, turns: int) -> StopReason | None:
        if self.steps[-1].status == TurnStatus.CUT_OFF and self.limits.stop_on_cut_off:
            return StopReason.REPLY_LIMIT
        if turns == self.limits.turns:
            return StopReason.TURN_LIMIT
        if self.limits.generated_tokens and self._generated_tokens >= self.limits.generated_tokens:
            return StopReason.TOKEN_LIMIT
        return None

    @property
    def _generated_tokens(self) -> int:
        return sum(turn.tokens for turn in self.steps)

    @property
    def _reward(self) -> float:
        return math.fsum(turn.reward for turn in self.steps)

    @property
    def _succeeded(self) -> bool:
        if self.reported_success is not None:
            return self.reported_success
        return is_success(self._reward, self.suite.success_reward)

    def _warn_of_doubtful_success(self, reason: StopReason) -> None:
        is_own = isinstance(self.suite, GymSuite | ToolSuite)
        was_told = self.reported_success is not None or "success_reward" in self.suite.model_fields_set
        if (
            is_own
            and not (was_told or self.gate.counts_partial_credit)
            and not is_all_or_nothing(self._reward)
        ):
            warn_once(_SUCCESS_IS_GUESSED)
        if self._reward > 0 or not self._succeeded:
            return
        if self.reported_success and self.suite.success_reward > 0:
            warn_once(_SUCCESS_WITHOUT_REWARD)
        if self.reported_success is None and reason not in TERMINATED:
            warn_once(_SUCCESS_BY_DEFAULT, self.suite.success_reward)

    def _warn_unless_finite(self, generation: Generation) -> None:
        states_finite = generation.activations is None or np.isfinite(generation.activations).all()
        if not (states_finite and math.isfinite(sum(generation.logprobs))):
            log.warning(
                "Episode %s has a log-probability or an activation that is not finite in model call %d. A "
                "scorer that needs it gives that call no score, and the episode runs on.",
                self.spec.episode_id,
                len(self.steps) + 1,
            )
