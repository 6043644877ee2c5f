"""TextCraft as an ordinary verifiers taskset. It knows nothing of the gate, which verifiers.toml plugs in."""

import itertools
from collections.abc import Iterator

import verifiers.v1 as vf

from doomcut.envs import TextCraftSuite

__all__ = ["CraftEnv", "CraftTaskset"]

SUITE = TextCraftSuite(depths=[2], prompt="plain")
PROMPT = SUITE.build_prompt()


class CraftData(vf.TaskData):
    goal: str
    seed: int


class CraftTask(vf.Task[CraftData]):
    @property
    def key(self) -> str:
        return self.data.goal


class CraftTaskset(vf.Taskset[CraftTask]):
    INFINITE = True

    def load(self) -> Iterator[CraftTask]:
        for seed, goal in enumerate(itertools.cycle(SUITE.task_names())):
            first, _ = SUITE.make().reset(seed=seed, options={"task": goal})
            data = CraftData(goal=goal, seed=seed, prompt=first, system_prompt=PROMPT.instructions or None)
            yield CraftTask(data, self.config.task)


class CraftEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class CraftEnv(vf.Env[CraftEnvConfig]):
    async def run(self, task: CraftTask, agents: vf.Agents) -> None:
        game, reward = SUITE.make(), 0.0
        game.reset(seed=task.data.seed, options={"task": task.data.goal})
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated:
                observation, reward, done, _, _ = game.step(SUITE.parse(segment.last_reply, PROMPT) or "")
                if done:
                    break
                segment = await interaction.turn(observation)
        interaction.trace.record_reward("crafted", reward)
