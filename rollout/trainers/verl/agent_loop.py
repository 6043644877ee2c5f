"""The agent loop `doomcut`: one episode on verl's inference server."""

# pyright: reportMissingImports=false

from dataclasses import replace
from functools import lru_cache
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register

from ...agent.chat import Chat, load_chat
from ...agent.episode import Gating, play_episode
from ...config import Config
from ...gating.settings import Settings
from ...runtime.actors import RayActor
from ...runtime.recovery import with_retries
from ...runtime.shared_gate import SharedGate
from ...storage.records import to_parquet
from ...types import VALIDATION, Episode, EpisodeSpec, Terms
from ..batch import completion, make_batch
from .options import NAME, settings
from .server import ServerEngine

_prepared: dict[int, tuple[Any, Config, Chat]] = {}
"""By the id of verl's config, which is kept with them. verl builds a new loop for each episode."""


@register(NAME)
class AgentLoop(AgentLoopBase):
    """The trainer `doomcut` gives each training row its orders. A row without them is never gated."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        config, chat = self._prepare()
        if "task" not in row:
            raise ValueError("the data set needs a column `task`; `doomcut prepare tasks` writes one")
        orders, sample = row.get(NAME), int(row.get("session_id", 0))
        spec = EpisodeSpec(str(row["task"]), int(row.get("index", 0)), sample, config.seed, VALIDATION)
        gating, observer = Gating(), None
        if orders:
            terms = Terms(**orders["terms"] | {"keep": tuple(orders["terms"]["keep"])})
            spec = replace(
                spec, visit=orders["visit"], phase="train", rule=terms.rule if terms.scored else None
            )
            gating = Gating(_gate(orders["gate"], config.gate.timeout), terms)
            observer = _actor(orders["observer"]) if terms.keep else None
        steps: list[int] = []

        async def attempt(_last: bool) -> Episode:
            engine, timeout = (
                ServerEngine(self.server_manager, sampling_params, observer),
                config.workers.episode_timeout,
            )
            episode = await play_episode(spec, config.env, chat, engine, config.limits, gating, timeout)
            steps[:] = engine.steps or [int(row.get("global_steps", 0))]
            return episode

        episode = await with_retries(attempt, config.workers.retries)
        if episode.success is None and not orders:
            raise RuntimeError(f"the task {spec.task!r} has no outcome: {episode.error}")
        return self._output(replace(episode, policy_version=min(steps)), steps)

    def _output(self, episode: Episode, steps: list[int]) -> AgentLoopOutput:
        """It ends on a reply, where verl puts the reward, whose mean is corrected for aborts."""
        batch = make_batch([episode])
        prompt, response, mask, logprobs = completion(batch, 0, self.tokenizer.eos_token_id)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=mask,
            response_logprobs=logprobs,
            reward_score=float(batch.estimated_rewards[0]) if batch.usable[0] else 0.0,
            num_turns=2 * episode.calls,
            metrics=AgentLoopMetrics(generate_sequences=sum(turn.seconds for turn in episode.steps)),
            extra_fields={
                "min_global_steps": min(steps),
                "max_global_steps": max(steps),
                "reward_extra_info": {"acc": float(bool(episode.success))},
                NAME: to_parquet([episode]),
            },
        )

    def _prepare(self) -> tuple[Config, Chat]:
        if id(self.config) not in _prepared:
            config = settings(self.config)
            _prepared[id(self.config)] = (
                self.config,
                config,
                load_chat(config, config.model.name, self.tokenizer),
            )
        return _prepared[id(self.config)][1:]


_actor = lru_cache(maxsize=4)(RayActor)


@lru_cache(maxsize=1)
def _gate(name: str, timeout: float) -> SharedGate:
    return SharedGate(_actor(name), Settings(), timeout)
