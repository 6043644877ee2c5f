"""An environment whose task says how it ends, and a reward function for verl that disagrees with it."""

import time
from typing import ClassVar

import gymnasium

from support.envs import TextEnv

KEY = "opens-the-desk"


class Desk(TextEnv):
    """Its one step tells how many are open in this process."""

    open: ClassVar = set()

    def __init__(self, api_key):
        assert api_key == KEY

    def reset(self, *, seed=None, options=None):
        self.task = options["task"]
        self.open.add(self)
        return f"Your task: {self.task}", {}

    def step(self, action):
        if self.task == "raises":
            raise ConnectionError("the desk is closed")
        time.sleep(0.3 * (self.task == "slow"))
        return str(len(self.open)), float(self.task == "wins"), True, False, {}

    def close(self):
        self.open.discard(self)


def compute_score(data_source, solution_str, ground_truth, extra_info):
    task = next(each["content"] for each in extra_info["messages"] if each["role"] == "user")
    assert extra_info["messages"][-1]["role"] == "assistant"
    assert extra_info["environment_reward"] == task.endswith("wins")
    score = float(task.endswith("loses"))
    return {"score": score, "acc": score, "won": task.endswith("wins")}


if "Desk-v0" not in gymnasium.registry:  # verl loads this file again, by its path
    gymnasium.register("Desk-v0", Desk)
