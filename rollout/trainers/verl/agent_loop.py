"""The agent loop `doomcut`: one episode of our environments, on verl's inference server."""

# pyright: reportMissingImports=false

import asyncio
import math
from dataclasses import replace
from typing import Any, NamedTuple

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register

from ...agent.chat import Chat
from ...agent.episode import Gating, play_episode
from ...agent.loading import load_chat
from ...config import Config
from ...runtime.recovery import with_retries
from ...storage.records import to_parquet
from ...types import VALIDATION, Episode, EpisodeSpec, StopReason
from ..batch import completion, make_batch
from .options import ERROR, MANAGED, NAME, NO_TASKS, ROUTED, has_rewards, settings
from .orders import actor_named, gate_named, terms_of
from .server import ServerEngine


class _Prepared(NamedTuple):
    verl: Any
    config: Config
    chat: Chat
    slots: asyncio.Semaphore
    """This process's part of `workers.slots` for each GPU."""
    observed_slots: asyncio.Semaphore
    """Its part of the one observer's slots. An episode that waited there would use up its time."""


_prepared: dict[int, _Prepared] = {}
"""By the id of verl's config, which is kept with them. verl builds a new loop for each episode."""


@register(NAME)
class AgentLoop(AgentLoopBase):
    """The trainer `doomcut` gives each training row its orders. A row without them is never gated."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        _, config, chat, slots, observed_slots = self._prepare()
        if "task" not in row:
            raise ValueError(NO_TASKS)
        orders, sample = row.get(NAME), int(row.get("session_id", 0))
        spec = EpisodeSpec(str(row["task"]), int(row.get("index", 0)), sample, config.seed, VALIDATION)
        gating, observer = Gating(), None
        if orders:
            terms = terms_of(orders)
            spec = replace(
                spec, visit=orders["visit"], phase="train", rule=terms.rule if terms.scored else None
            )
            gating = Gating(gate_named(orders["gate"], config.gate.timeout), terms)
            observer = actor_named(orders["observer"]) if terms.keep else None
        engines: list[ServerEngine] = []

        async def attempt(_last: bool) -> Episode:
            engines.append(engine := ServerEngine(self.server_manager, sampling_params, observer))
            timeout = config.workers.episode_timeout
            return await play_episode(spec, config.env, chat, engine, config.limits, gating, timeout)

        async with observed_slots if observer else slots:
            episode = await with_retries(attempt, config.workers.retries)
        if episode.success is None and not self.config.get(MANAGED):
            raise RuntimeError(f"the task {spec.task!r} has no outcome: {episode.error}")
        steps = engines[-1].steps or [int(row.get("global_steps", 0))]
        output = self._output(replace(episode, policy_version=min(steps)), steps)
        if any(output.response_mask) and engines[-1].routed_experts is not None:
            output.routed_experts, output.extra_fields[ROUTED] = engines[-1].routed_experts, True
        if episode.reward is not None and has_rewards(self.config):
            prompt, rest = chat.messages(episode)
            output.reward_score = None  # verl then asks the job's reward function or model
            output.extra_fields |= {
                "messages": [*prompt, *rest],
                "environment_reward": episode.reward,
                "stop_reason": episode.stop_reason.value,
            }
            # A reward model reads this very list, in which the data set has only the task's name.
            row["raw_prompt"][:] = prompt
        return output

    def _output(self, episode: Episode, steps: list[int]) -> AgentLoopOutput:
        """It ends on a reply, where verl puts the reward, whose mean is corrected for aborts."""
        batch = make_batch([episode])
        prompt, response, mask, logprobs = completion(batch, 0, self.tokenizer.eos_token_id)
        failed = episode.reward is None and episode.stop_reason != StopReason.ABORTED
        error = {ERROR: episode.error or episode.stop_reason.value} if failed else {}
        accuracy = {} if episode.success is None else {"acc": float(episode.success)}
        # The trainer replaces an error's score before it logs any. A validation's is dumped as it is.
        unknown = math.nan if episode.spec.phase == VALIDATION else 0.0
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=mask,
            response_logprobs=logprobs,
            reward_score=float(batch.estimated_rewards[0]) if batch.usable[0] else unknown,
            num_turns=2 * episode.calls,
            metrics=AgentLoopMetrics(generate_sequences=sum(turn.seconds for turn in episode.steps)),
            extra_fields={
                "min_global_steps": min(steps),
                "max_global_steps": max(steps),
                "reward_extra_info": accuracy | error,
                NAME: to_parquet([episode]),
                ROUTED: False,
                **error,
            },
        )

    def _prepare(self) -> _Prepared:
        if id(self.config) not in _prepared:
            config, processes = settings(self.config), self.rollout_config.agent.num_workers
            chat, workers = load_chat(config, config.model.name, self.tokenizer), config.workers
            shares = (max(1, workers.slots * holders // processes) for holders in (workers.count, 1))
            _prepared[id(self.config)] = _Prepared(self.config, config, chat, *map(asyncio.Semaphore, shares))
        return _prepared[id(self.config)]
