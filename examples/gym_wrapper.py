"""The gate around a Gymnasium environment, in a loop that knows nothing of it.

    python examples/gym_wrapper.py

`stand_in` takes your model's place, so this runs in seconds. Without a W&B login, set WANDB_MODE=offline.
"""

import random

import gymnasium
import wandb

import doomcut
from doomcut.envs import TextCraftSuite
from doomcut.envs.textcraft.solver import solve

rng = random.Random(0)
tasks = TextCraftSuite(depths=[2]).task_names()


def stand_in(task: str, observations: list[str]) -> str:
    """It follows the solution, slips at times, and seldom finds its way back."""
    lost = observations[-1].startswith("Could not")
    if rng.random() < (0.98 if lost else 0.15):
        return f"get {rng.randint(1, 9)} luck"
    return solve(task)[sum(each.startswith(("Got", "Crafted")) for each in observations)]


gate = doomcut.Gate(recall=0.9, guarantee="expected", seed=0)
env = doomcut.GatedEnv(gymnasium.make("doomcut.envs:TextCraft-v0", max_episode_steps=20), gate)

with env, wandb.init(project="doomcut") as run:
    for step in range(100):
        task, returns = rng.choice(tasks), []
        for _ in range(8):
            observation, info = env.reset(seed=step, options={"task": task})
            observations, total, over = [observation], 0.0, False
            while not over:
                observation, reward, terminated, truncated, info = env.step(stand_in(task, observations))
                observations.append(observation)
                total, over = total + float(reward), terminated or truncated
            returns.append(total)  # train on this, less the group's mean
        run.log(gate.metrics() | {"train/return": sum(returns) / len(returns)})

print(
    {key: gate.metrics()[key] for key in ("episodes/aborted", "saved/fraction_estimated", "recall/estimated")}
)
