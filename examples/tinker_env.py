"""The gate in tinker-cookbook. Return `GatedGroup(builder, tokenizer)` from the training set's `get_batch`.

Leave the test set as it is, and `remove_constant_reward_groups` off.
"""

from dataclasses import dataclass, replace
from typing import Any

from tinker_cookbook.rl.types import Env, EnvGroupBuilder, StepResult, Trajectory

import doomcut

gate = doomcut.Gate(recall=0.9, guarantee="expected")  # with a `rollout_executor`, one in each process


class Gated(Env):
    """Around the `Env` of tokens, so that its penalties for parse errors and overflow are corrected too."""

    def __init__(self, env: Env, tokenizer: Any) -> None:
        self.env, self.decode, self.episode = env, tokenizer.decode, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)  # such as `rollout_limits`

    async def initial_observation(self) -> Any:
        if isinstance(first := await self.env.initial_observation(), tuple):  # else the prompt is too long
            self.seen = first[0].to_ints()
            self.episode = doomcut.GatedEpisode(gate, self.decode(self.seen))
        return first

    async def step(self, action: list[int], *, extra: Any = None) -> StepResult:
        out = await self.env.step(action, extra=extra)
        before, self.seen = self.seen + action, out.next_observation.to_ints()
        kept = next(
            (n for n, (a, b) in enumerate(zip(before, self.seen, strict=False)) if a != b), len(before)
        )
        texts = self.decode(action), self.decode(self.seen[kept:])
        reward, done = self.episode.step(*texts, out.reward, out.episode_done, tokens=len(action))
        return replace(out, reward=reward, episode_done=done)


@dataclass
class GatedGroup(EnvGroupBuilder):
    builder: EnvGroupBuilder
    tokenizer: Any

    async def make_envs(self) -> list[Gated]:
        return [Gated(env, self.tokenizer) for env in await self.builder.make_envs()]

    async def compute_group_rewards(self, trajectories: list[Trajectory], envs: list[Gated]) -> list[Any]:
        late = await self.builder.compute_group_rewards(trajectories, [each.env for each in envs])
        if any(reward for reward, _ in late):
            raise ValueError("the gate corrects the rewards of `step`, and cannot correct a group's")
        for each, (_, metrics) in zip(envs, late, strict=True):
            if each.episode:
                each.episode.finish()  # a rollout limit may have ended it
                metrics.update(each.episode.metrics())
        return late

    async def cleanup(self) -> None:
        await self.builder.cleanup()

    def logging_tags(self) -> list[str]:
        return self.builder.logging_tags()

    def rollout_strategy(self) -> Any:
        return self.builder.rollout_strategy()

    def termination_policy(self) -> Any:
        return self.builder.termination_policy()
