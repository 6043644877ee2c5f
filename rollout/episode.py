"""The episode loop: one environment, an engine and a gate. It knows nothing of Ray."""

import asyncio
import math
import time
from dataclasses import dataclass

import numpy as np

from ..envs import Suite
from ..envs.prompt import CUT_OFF_NOTICE
from ..probes.features import Behaviour
from .async_env import AsyncEnv
from .chat import Chat
from .config import LimitsConfig
from .engines import Engine, Generation, Request
from .gate import Gate, Query
from .types import NO_OUTCOME, Episode, EpisodeSpec, StopReason, Turn, TurnStatus, Verdict


@dataclass(frozen=True)
class Gating:
    """How one collection treats its episodes. The default is mode `off`."""

    gate: Gate | None = None
    layers: tuple[int, ...] = ()
    """With a gate, its one layer, if it reads any. Without, the layers whose activations are kept."""
    audit_probability: float = 1.0
    """1 is shadow mode: every flagged episode plays on."""


async def play_episode(
    spec: EpisodeSpec,
    suite: Suite,
    chat: Chat,
    engine: Engine,
    limits: LimitsConfig,
    gating: Gating | None = None,
    timeout: float | None = None,
) -> Episode:
    """Always returns a record: errors, a timeout and cancellation become its stop reason."""
    started, error = time.monotonic(), None
    play = _Play(spec, suite, chat, engine, limits, gating or Gating())
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            reason = await play.run()
            await play.settle()
    except asyncio.CancelledError:
        reason = StopReason.CANCELLED
    except Exception as cause:
        reason = StopReason.ERROR
        error = (
            f"not finished after {timeout:g} s" if deadline.expired() else f"{type(cause).__name__}: {cause}"
        )
    engine.release(spec.episode_id)
    closed = await play.env.close()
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
    ) -> None:
        self.spec, self.suite, self.chat = spec, suite, chat
        self.engine, self.limits, self.gating = engine, limits, gating
        self.env = AsyncEnv(suite)
        self.first_observation = ""
        self.token_ids: list[int] = []
        self.steps: list[Turn] = []
        self.activations: list[np.ndarray] = []
        self.behaviour = Behaviour()
        self.scores: list[float] = []
        self.gate_seconds: list[float] = []
        self.observer_tokens, self.observer_seconds = 0, 0.0
        self.flag: tuple[int, Verdict] | None = None
        self.pending: asyncio.Task[Verdict | None] | None = None

    async def run(self) -> StopReason:
        sampling = self.spec.stream("sampling")
        self.first_observation = await self.env.reset(self.spec.task, self.spec.env_seed)
        context = self.chat.begin(self.first_observation)
        if not self.fits(context):
            raise ValueError(
                f"the first prompt has {len(context)} tokens, which leaves no room for a reply "
                f"in limits.context_tokens={self.limits.context_tokens}"
            )
        while True:
            prompt = self.token_ids + context
            seed = int(sampling.integers(2**63))
            generation = await self.engine.generate(
                Request(
                    self.spec.episode_id,
                    prompt,
                    self.limits.reply_tokens,
                    self.chat.stop_tokens,
                    seed,
                    self.gating.layers,
                )
            )
            self.token_ids = prompt + generation.token_ids
            self.observer_tokens += generation.observer_tokens
            self.observer_seconds += generation.observer_seconds
            if reason := await self.act(generation, len(prompt)):
                return reason
            if len(self.steps) == self.limits.turns:
                return StopReason.TURN_LIMIT
            context = self.chat.follow(generation.token_ids, self.steps[-1].observation)
            if not self.fits(context):
                return StopReason.CONTEXT_LIMIT
            if await self.doomed(generation):
                return StopReason.ABORTED

    def fits(self, context: list[int]) -> bool:
        return len(self.token_ids) + len(context) + self.limits.reply_tokens <= self.limits.context_tokens

    async def act(self, generation: Generation, start: int) -> StopReason | None:
        """Carry out a reply, record the turn, and say whether it ended the episode."""
        action, reward, terminated, truncated = None, 0.0, False, False
        if generation.cut_off:
            status, observation = TurnStatus.CUT_OFF, CUT_OFF_NOTICE
        elif (action := self.suite.parse(self.chat.read(generation.token_ids), self.chat.prompt)) is None:
            status, observation = TurnStatus.MALFORMED, self.chat.prompt.reminder
        else:
            observation, reward, terminated, truncated, info = await self.env.step(action)
            status = TurnStatus.REJECTED if info.get("rejected") else TurnStatus.OK
        self.steps.append(
            Turn(start, generation.logprobs, generation.prefilled_tokens, action, observation, status, reward)
        )
        if generation.activations is not None and self.gating.gate is None:
            self.activations.append(generation.activations)
        if terminated:
            return StopReason.SUCCEEDED if self.succeeded else StopReason.FAILED
        if truncated:
            return StopReason.TRUNCATED
        return StopReason.REPLY_LIMIT if generation.cut_off and self.limits.stop_on_cut_off else None

    async def doomed(self, generation: Generation) -> bool:
        """Ask the gate about the round just played. Wait only for an answer that could end the episode."""
        if self.gating.gate is None:
            return False
        await self.settle()
        query = Query(
            activation=None if generation.activations is None else generation.activations[0],
            behaviour=observe(self.behaviour, self.steps[-1]),
            earlier_scores=list(self.scores),
            tokens=[turn.tokens for turn in self.steps],
        )
        self.pending = asyncio.create_task(self.ask(self.gating.gate, query, time.monotonic()))
        if self.flag or self.gating.audit_probability == 1:
            return False
        await self.settle()
        return bool(self.flag) and self.spec.stream("audit").random() >= self.gating.audit_probability

    async def ask(self, gate: Gate, query: Query, since: float) -> Verdict | None:
        verdict = await gate.judge(query)
        self.gate_seconds.append(time.monotonic() - since)
        return verdict

    async def settle(self) -> None:
        """Take in the gate's outstanding answer, if there is one."""
        if self.pending is None:
            return
        verdict, self.pending = await self.pending, None
        if verdict is None or math.isnan(verdict.score):
            self.scores.append(math.nan)
            return
        self.scores.append(verdict.score)
        if verdict.flagged and not self.flag:
            self.flag = len(self.scores), verdict

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.steps)

    @property
    def succeeded(self) -> bool:
        return self.reward >= self.suite.success_reward

    def record(self, reason: StopReason, error: str | None, closed: bool, seconds: float) -> Episode:
        known = reason not in NO_OUTCOME
        return Episode(
            spec=self.spec,
            stop_reason=reason,
            reward=self.reward if known else None,
            success=self.succeeded if known else None,
            first_observation=self.first_observation,
            token_ids=self.token_ids,
            steps=self.steps,
            layers=self.gating.layers if self.activations else (),
            activations=np.stack(self.activations) if self.activations else None,
            scores=self.scores,
            flag_round=self.flag[0] if self.flag else None,
            audit_probability=self.gating.audit_probability if self.flag else None,
            predicted_reward=self.flag[1].predicted_reward if self.flag else None,
            gate_seconds=self.gate_seconds[: len(self.scores)],
            observer_tokens=self.observer_tokens,
            observer_seconds=self.observer_seconds,
            close_failed=not closed,
            error=error,
            seconds=seconds,
        )


def observe(behaviour: Behaviour, turn: Turn) -> np.ndarray:
    """An episode's behaviour features after its next turn."""
    return behaviour.after(turn.logprobs, turn.start + turn.tokens, turn.action, turn.status != TurnStatus.OK)
