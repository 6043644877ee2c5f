"""The agent loop `doomcut`, which runs an episode of one of our environments on verl's inference server."""

# pyright: reportMissingImports=false

import asyncio
import json
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register

from ...agent.episode import Gating, run_episode
from ...agent.loading import load_chat
from ...config.files import load_config
from ...runtime.actors import RayActor
from ...runtime.recovery import with_retries
from ...types import VALIDATION, Episode, EpisodeSpec
from ..batch import completion, make_batch
from .records import ASSIGNMENT, ERROR, LACKS_ROUTES, RECORD, Assignment, Record, scorer_client
from .server import ServerEngine, keeps_prefix_cache
from .settings import NAME, NO_TASKS, RESOLVED, has_own_reward


class _Shared:
    """What the episodes in one of verl's loop workers share, since verl builds a new loop for each."""

    def __init__(self, config_json: str, tokenizer: Any, loop_workers: int) -> None:
        self.config = load_config(json.loads(config_json))
        self.chat = load_chat(self.config, self.config.model.name, tokenizer)
        workers = self.config.workers
        self.slots = asyncio.Semaphore(max(1, workers.slots * workers.count // loop_workers))
        # The one observer has `workers.slots` in all. An episode that waited there would use up its time.
        self.observer_slots = asyncio.Semaphore(max(1, workers.slots // loop_workers))


_shared = lru_cache(maxsize=1)(_Shared)
_actor_named = lru_cache(maxsize=1)(RayActor)


@register(NAME)
class EnvLoop(AgentLoopBase):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        if RESOLVED not in self.config:
            raise ValueError(f"the loop {NAME} needs +{NAME}=CONFIG")
        if "task" not in row:
            raise ValueError(NO_TASKS)
        shared = _shared(self.config[RESOLVED], self.tokenizer, self.rollout_config.agent.num_workers)
        episode, engine = await self._run_episode(shared, sampling_params, row)

        steps = engine.weight_steps or [int(row.get("global_steps", 0))]
        awaits_reward = episode.reward is not None and has_own_reward(self.config)
        output = output_of(episode, filler=self.tokenizer.eos_token_id, awaits_reward=awaits_reward)
        output.extra_fields["min_global_steps"] = min(steps)
        output.extra_fields["max_global_steps"] = max(steps)
        if any(output.response_mask):
            output.routed_experts = engine.routed_experts
        output.extra_fields[LACKS_ROUTES] = output.routed_experts is None
        if awaits_reward:
            prompt, rest = shared.chat.messages(episode)
            output.extra_fields["messages"] = prompt + rest
            output.extra_fields["environment_reward"] = episode.reward
            output.extra_fields["stop_reason"] = episode.stop_reason.value
            # A reward model reads this very list, in which the data set has only the task's name.
            row["raw_prompt"][:] = prompt
        return output

    async def _run_episode(
        self, shared: _Shared, sampling_params: dict[str, Any], row: dict[str, Any]
    ) -> tuple[Episode, ServerEngine]:
        """Return the episode, and the engine of its last attempt."""
        config = shared.config
        spec = EpisodeSpec(
            task=str(row["task"]),
            visit=int(row.get("index", 0)),
            sample=int(row.get("session_id", 0)),
            seed=config.seed,
            phase=VALIDATION,
        )
        gating = None
        observer = None
        if row.get(ASSIGNMENT):
            assignment = Assignment.model_validate(row[ASSIGNMENT])
            spec = replace(spec, visit=assignment.visit, phase="train")
            scorer = scorer_client(assignment.scorer, assignment.timeout)
            gating = Gating(scorer=scorer, setup=assignment.setup)
            if assignment.observer:
                observer = _actor_named(assignment.observer)
        engines: list[ServerEngine] = []
        caches = keeps_prefix_cache(self.rollout_config)

        async def attempt(_is_last: bool) -> Episode:
            engines.append(ServerEngine(self.server_manager, sampling_params, observer, caches=caches))
            return await run_episode(
                spec=spec,
                suite=config.env,
                chat=shared.chat,
                engine=engines[-1],
                limits=config.limits,
                gating=gating,
                timeout=config.workers.episode_timeout,
            )

        async with shared.observer_slots if observer else shared.slots:
            episode = await with_retries(attempt, config.workers.retries)
        return episode, engines[-1]


def output_of(episode: Episode, *, filler: int, awaits_reward: bool = False) -> AgentLoopOutput:
    """Return an episode as verl takes it. One without usable replies becomes a `filler` token, masked out."""
    prompt, response, mask, logprobs = completion(make_batch([episode]), 0, filler)
    turn_starts = [turn.start - len(prompt) for turn in episode.steps] if any(mask) else []
    gate_seconds = sum(episode.gate_seconds) + episode.observer_seconds
    reward_info: dict[str, Any] = {}
    extra_fields = {
        RECORD: Record(episode, turn_starts, awaits_reward, gate_seconds).encode(),
        "reward_extra_info": reward_info,
    }
    if episode.success is not None:
        reward_info["acc"] = float(episode.success)
    score = episode.outcome.estimated_reward
    if score is None:
        reward_info[ERROR] = episode.error or episode.stop_reason.value
        extra_fields[ERROR] = reward_info[ERROR]
        # The trainer replaces an error's score before it logs any. A validation's is dumped as it is.
        score = math.nan if episode.spec.phase == VALIDATION else 0.0
    return AgentLoopOutput(
        prompt_ids=prompt,
        response_ids=response,
        response_mask=mask,
        response_logprobs=logprobs,
        reward_score=None if awaits_reward else score,  # without one, verl asks the job's reward function
        num_turns=2 * episode.calls,
        metrics=AgentLoopMetrics(generate_sequences=sum(turn.seconds for turn in episode.steps)),
        extra_fields=extra_fields,
    )
