"""## Long replies

A thinking model spends most of its tokens inside one reply. With `gate.every_tokens=256`, the reply pauses
every 256 tokens for the gate to decide, in any environment. The sampled text is the same as without pauses,
up to rounding.

- Each piece is a model call, with its own entry in `Episode.steps`. Calibration, `flag_round` and the
  advantages count these calls; the execution tax counts whole replies.
- The scorer reads the first 400 and last 200 characters of a piece. A cascade holds only for the
  `every_tokens` that it was calibrated with.
- The transformers engine waits for a decision that could stop the reply. vLLM does not wait: what it
  generates meanwhile is dropped on an abort, and left out of `tokens/generated`.
- Validation episodes and `gate.mode=off` do not pause. A trainer's own loop and the proxy decide only between
  turns.
"""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ...envs import Suite, ToolSuite, hosting
from ...envs.contract import Answer
from ...envs.grammar import Constraint, reply_grammar
from ..config import LimitsConfig
from ..engines import Engine, Generation, Request
from ..gating.dataset import describe, opening
from ..gating.session import Session, SessionSource, warn_once
from ..gating.transcript import Message
from ..types import NO_OUTCOME, VALIDATION, Episode, EpisodeSpec, StopReason, Terms, Turn, TurnStatus, reaches
from .async_env import CLOSE_SECONDS, AsyncEnv
from .chat import Chat
from .dialogue import Dialogue
from .tool_chat import ToolChat, ToolDialogue

if TYPE_CHECKING:
    from .judge import Judge

log = logging.getLogger(__name__)

_COURSE = ("forecasts", "variances", "chances", "skip_below", "skip_draw", "within_groups")
_SUCCESS_WITHOUT_REWARD = (
    "Episodes with no reward count as successes, since their info['success'] says so. If that key is about "
    "one action, and not the episode, rename it."
)
_SUCCESS_BY_DEFAULT = (
    "Episodes that run into a limit with no reward count as successes, since env.success_reward is %g. If "
    "they are not, have the environment say so in info['success']."
)


@dataclass(frozen=True)
class Gating:
    """How one collection treats its episodes. The default is mode `off`."""

    gate: SessionSource | None = None
    terms: Terms = Terms()
    """For an episode that brings none of its own."""
    judge: "Judge | None" = None
    every_tokens: int | None = None

    def of(self, spec: EpisodeSpec) -> "Gating":
        return Gating() if spec.phase == VALIDATION else replace(self, terms=spec.terms or self.terms)


async def play_episode(
    spec: EpisodeSpec,
    suite: Suite,
    chat: Chat,
    engine: Engine,
    limits: LimitsConfig,
    gating: Gating | None = None,
    timeout: float | None = None,
    constrain: Constraint = "none",
    close_timeout: float = CLOSE_SECONDS,
) -> Episode:
    """Always returns a record: errors, a timeout and cancellation become its stop reason."""
    started, error = time.monotonic(), None
    play = _Play(spec, suite, chat, engine, limits, (gating or Gating()).of(spec), constrain)
    deadline, task = asyncio.timeout(timeout), asyncio.current_task()
    try:
        async with deadline:
            reason = await play.run()
            await play.settle()
    except BaseException as cause:  # a user's parser or engine may raise anything, `CancelledError` included
        if task and asyncio.current_task(task.get_loop()) is not task:
            raise  # Python is closing this coroutine, which may await nothing more
        reason = StopReason.CANCELLED
        if not (isinstance(cause, asyncio.CancelledError) and task and task.cancelling()):
            reason = StopReason.ERROR
            error = f"not finished after {timeout:g} s" if deadline.expired() else hosting.describe(cause)
    engine.release(spec.episode_id)
    if play.pending:
        play.pending.cancel()
    if play.gating.judge:
        play.gating.judge.release(spec.episode_id)
    closed = await play.env.close(close_timeout, deadline.expired())
    return play.record(reason, error, closed, time.monotonic() - started)


class _Play:
    """The state of an episode in progress."""

    def __init__(
        self,
        spec: EpisodeSpec,
        suite: Suite,
        chat: Chat,
        engine: Engine,
        limits: LimitsConfig,
        gating: Gating,
        constrain: Constraint,
    ) -> None:
        self.spec, self.suite, self.chat, self.constrain = spec, suite, chat, constrain
        self.engine, self.limits, self.gating = engine, limits, gating
        self.env = AsyncEnv(suite)
        if isinstance(suite, ToolSuite) and isinstance(chat, ToolChat):
            self.dialogue = ToolDialogue(suite, chat, self.env)
        else:
            self.dialogue = Dialogue(suite, chat, self.env, constrain != "none")
        self.told_success: bool | None = None
        self.unit: str | None = None
        self.first_observation = ""
        self.actions: tuple[str, ...] | None = None
        self.token_ids: list[int] = []
        self.steps: list[Turn] = []
        self.activations: list[np.ndarray] = []
        self.messages: list[Message] = []
        self.gate_seconds: list[float] = []
        self.observer_tokens, self.observer_seconds = 0, 0.0
        self.pending: asyncio.Task[bool] | None = None
        terms, self.session = gating.terms, None
        self.layers = terms.keep or (() if terms.layer is None else (terms.layer,))
        if gating.gate and terms.scored:
            self.session = gating.gate.start(spec.task, spec.visit, spec.sample, seed=spec.seed, terms=terms)

    async def run(self) -> StopReason:
        if self.session and self.session.terms.settled and (await self.session.acheck_start()).stop:
            return StopReason.ABORTED
        sampling = self.spec.stream("sampling")
        first = await self.env.reset(self.spec.task, self.spec.env_seed)
        self.first_observation, self.actions = first.observation, first.actions
        self.unit, self.messages = self.suite.unit_of(self.spec.task), opening(first.observation)
        context = self.dialogue.begin(first)
        if not self.fits(context):
            raise ValueError(
                f"the first prompt has {len(context)} tokens, which leaves no room for a reply "
                f"in limits.context_tokens={self.limits.context_tokens}"
            )
        turns = retries = 0
        while True:
            prompt = self.token_ids + context
            request = self.request(prompt, int(sampling.integers(2**63)))
            while True:
                generation, answer = await self.call(request, prompt, retries > 0)
                reply = self.token_ids[len(prompt) :]
                if not generation.paused:
                    break
                if await self.doomed(generation):
                    return StopReason.ABORTED
                request = self.rest_of(request, generation, len(reply))
            if answer.terminated:
                return StopReason.SUCCEEDED if self.succeeded else StopReason.FAILED
            if answer.truncated:
                return StopReason.TRUNCATED
            retries = retries + 1 if self.steps[-1].wasted and retries < self.limits.retries else 0
            turns += not retries
            if not (limit := self.limit_reached(turns)):
                context = self.dialogue.follow(prompt, reply, answer)
                limit = None if self.fits(context) else StopReason.CONTEXT_LIMIT
            if limit:
                last = self.steps[-1]
                self.steps[-1] = replace(last, reward=last.reward + await self.dialogue.last_reward())
                return limit
            if await self.doomed(generation):
                return StopReason.ABORTED

    async def call(self, request: Request, prompt: list[int], retry: bool) -> tuple[Generation, Answer]:
        """Generate, carry out the reply to the `prompt` unless it has paused, and record the call."""
        asked = time.monotonic()
        generation = await self.engine.generate(request)
        seconds, self.token_ids = time.monotonic() - asked, request.token_ids + generation.token_ids
        self.observer_tokens += generation.observer_tokens
        self.observer_seconds += generation.observer_seconds
        self.check_numbers(generation)
        reply = self.token_ids[len(prompt) :]
        if not (generation.paused or generation.cut_off) and self.chat.stopped_in_thought(reply):
            room = len(reply) < self.limits.reply_tokens
            generation = replace(generation, paused=room, cut_off=not room)
        if generation.paused:
            action, status, answer = self.chat.read(generation.token_ids), TurnStatus.PAUSED, Answer("", None)
        else:
            action, status, answer = await self.dialogue.handle(prompt, reply, generation.cut_off)
        if answer.actions is not None:
            self.actions = answer.actions
        if answer.success is not None:
            self.told_success = answer.success
        call = len(request.token_ids), generation.logprobs, generation.prefilled_tokens
        self.steps.append(Turn(*call, action, answer.observation, status, answer.reward, retry, seconds))
        if generation.activations is not None and self.gating.terms.keep:
            self.activations.append(generation.activations)
        return generation, answer

    def request(self, prompt: list[int], seed: int) -> Request:
        grammar, action_format = None, self.chat.prompt.action_format
        if self.constrain == "format":
            grammar = reply_grammar(action_format)
        elif self.constrain == "actions":
            if not self.actions:
                raise ValueError(
                    "sampling.constrain=actions needs a list of texts in the env's info['actions']"
                )
            grammar = reply_grammar(action_format, self.actions)
        stop_tokens = self.chat.enders if grammar else self.chat.stop_tokens
        name, layers, every = self.spec.episode_id, self.layers, self.gating.every_tokens
        return Request(name, prompt, self.limits.reply_tokens, stop_tokens, seed, layers, grammar, every)

    def rest_of(self, request: Request, generation: Generation, written: int) -> Request:
        """For a reply that has paused after so many tokens."""
        request = replace(request, token_ids=self.token_ids)
        if generation.token_ids[-1] not in request.stop_tokens:
            return replace(request, sampled=request.sampled + len(generation.token_ids))
        # To the engine it has ended, at a line break inside its reasoning.
        rest = {"max_tokens": self.limits.reply_tokens - written, "stop_tokens": self.chat.enders}
        return replace(request, sampled=0, seed=request.seed ^ 1, **rest)

    def check_numbers(self, generation: Generation) -> None:
        states = generation.activations
        if not math.isfinite(sum(generation.logprobs)) or (
            states is not None and not np.isfinite(states).all()
        ):
            log.warning(
                "Episode %s has a log-probability or an activation that is not finite in model call %d. A "
                "scorer that needs it gives that call no score, and the episode runs on.",
                *(self.spec.episode_id, len(self.steps) + 1),
            )

    def fits(self, context: list[int]) -> bool:
        return len(self.token_ids) + len(context) + self.limits.reply_tokens <= self.limits.context_tokens

    def limit_reached(self, turns: int) -> StopReason | None:
        if self.steps[-1].status == TurnStatus.CUT_OFF and self.limits.stop_on_cut_off:
            return StopReason.REPLY_LIMIT
        if turns == self.limits.turns:
            return StopReason.TURN_LIMIT
        cap = self.limits.generated_tokens
        return StopReason.TOKEN_LIMIT if cap and sum(turn.tokens for turn in self.steps) >= cap else None

    async def doomed(self, generation: Generation) -> bool:
        """Ask the gate about the model call just made. Wait only for an answer that could end the episode."""
        if self.session is None:
            return False
        await self.settle()
        asking = self.ask(self.session, len(self.steps), generation.activations, time.monotonic())
        if self.session.may_stop:
            return await asking
        self.pending = asyncio.create_task(asking)
        return False

    async def ask(self, session: Session, rounds: int, states: np.ndarray | None, since: float) -> bool:
        messages, signals = describe(self.steps[rounds - 1])
        self.messages += messages
        if states is not None:
            signals["activation"] = dict(zip(self.layers, states, strict=True))
        if self.gating.judge:
            signals["judge"] = await self.consult(self.gating.judge, rounds)
        decision = await session.acheck(self.messages, **signals)
        self.gate_seconds.append(time.monotonic() - since)
        return decision.stop

    async def consult(self, judge: "Judge", rounds: int) -> float:
        try:
            reading = await judge.read(self.spec.episode_id, self.messages)
        except Exception as error:
            log.warning("The judge failed, so the episode runs on: %r", error)
            return math.nan
        self.observer_tokens += reading.tokens
        self.observer_seconds += reading.seconds
        return reading.logit

    async def settle(self) -> None:
        """Take in the gate's outstanding answer, if there is one."""
        if self.pending is not None:
            await self.pending
            self.pending = None

    @property
    def reward(self) -> float:
        return math.fsum(turn.reward for turn in self.steps)

    @property
    def succeeded(self) -> bool:
        told = self.told_success
        return reaches(self.reward, self.suite.success_reward) if told is None else told

    def record(self, reason: StopReason, error: str | None, closed: bool, seconds: float) -> Episode:
        known = reason not in NO_OUTCOME
        if known and self.told_success and self.reward <= 0 < self.suite.success_reward:
            warn_once(_SUCCESS_WITHOUT_REWARD)
        ran_out = known and reason not in (StopReason.SUCCEEDED, StopReason.FAILED)
        if ran_out and self.told_success is None and self.succeeded and self.reward <= 0:
            warn_once(_SUCCESS_BY_DEFAULT, self.suite.success_reward)
        outcome = self.session and self.session.finish(None)
        return Episode(
            spec=self.spec,
            stop_reason=reason,
            reward=self.reward if known else None,
            success=self.succeeded if known else None,
            first_observation=self.first_observation,
            token_ids=self.token_ids,
            steps=self.steps,
            layers=self.layers if self.activations else (),
            activations=np.stack(self.activations) if self.activations else None,
            scores=[math.nan if s is None else s for s in self.session.scores] if self.session else [],
            flag_round=outcome and outcome.flag_turn,
            audit_probability=outcome and outcome.audit_probability,
            predicted_reward=outcome and outcome.predicted_reward,
            gate_seconds=self.gate_seconds,
            observer_tokens=self.observer_tokens,
            observer_seconds=self.observer_seconds,
            close_failed=not closed,
            error=error,
            seconds=seconds,
            unit=self.unit,
            messages=self.dialogue.messages,
            spinning=self.env.spinning,
            peak=self.session and self.session.peak,
            **{name: getattr(outcome, name) for name in _COURSE if outcome},
        )
