"""Environments whose outcome does not depend on the policy."""

import os
import signal
import time
import zlib
from pathlib import Path

import gymnasium
import numpy as np


class TextEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(1000)


class Cue(TextEnv):
    """The outcome is drawn at reset and hinted at by a letter. Length, errors and task say nothing of it.

    With `shuffled`, the letter is that of an unrelated episode.
    """

    def __init__(self, shuffled=False):
        self.shuffled = shuffled

    def reset(self, *, seed=None, options=None):
        rng = np.random.default_rng(seed)
        self.wins, other = rng.random(2) < 0.4
        self.left = rng.integers(3, 7)
        self.cue = "wl"[int(other if self.shuffled else self.wins)] * 12
        return self.cue, {}

    def step(self, action):
        self.left -= 1
        return self.cue, float(self.wins and not self.left), not self.left, False, {}


class Coin(Cue):
    """Adds up to 0.05 by the last action, so that the episodes of a group differ."""

    def step(self, action):
        cue, reward, done, *rest = super().step(action)
        return cue, reward + done * (zlib.crc32(action.encode()) % 100) / 2000, done, *rest


class Wordy(Cue):
    """A long first prompt that no other episode shares, and short answers."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = "."
        return f"{seed} " * 15, {}


class Faulty(TextEnv):
    """Succeeds at its first step, unless the task names a fault. Leaves a trace of each call in `folder`."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        self.task, self.seed = options["task"], seed
        marker = self.folder / f"seen-{seed}"
        self.first_time = not marker.exists()
        marker.touch()
        return f"task {self.task} {seed}", {}

    def step(self, action):
        if self.task == "raises" or (self.task == "flaky" and self.first_time):
            raise ConnectionError("the server went away")
        if self.task == "always kills" or (self.task == "kills its worker" and self.first_time):
            os._exit(1)
        if self.task == "freezes its worker" and self.first_time:
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.task == "needs a file" and not (self.folder / "file").exists():
            raise FileNotFoundError("the file is missing")
        time.sleep({"slow": 2, "endless": 0.05}.get(self.task, 0))
        done = self.task not in ("endless", "truncates")
        return "ok", float(done and self.task != "loses"), done, self.task == "truncates", {}

    def close(self):
        (self.folder / f"closed-{self.seed}").touch()
        if self.task == "cannot close":
            raise OSError("no such session")


gymnasium.register("Cue-v0", Cue)
gymnasium.register("Coin-v0", Coin)
gymnasium.register("Wordy-v0", Wordy)
gymnasium.register("Faulty-v0", Faulty)


def gym_config(model, env_id, tasks, kwargs=None, **sections):
    env = {"type": "gym", "id": f"support.envs:{env_id}", "tasks": tasks, "kwargs": kwargs or {}}
    return {
        "model": {"name": model},
        "runtime": "local",
        "env": env | {"action_format": "bare", "instructions": "", "reminder": "?"},
        "limits": {"turns": 30, "retries": 0, "reply_tokens": 16},
        "workers": {"slots": 8, "threads": 1},
    } | sections


def cue_config(model, runtime="local"):
    """For training: a low target and one layer, so that aborts begin soon."""
    config = gym_config(
        model,
        "Coin-v0",
        [f"task {number}" for number in range(1000)],
        workers={"slots": 48, "threads": 1},
        gate={"timeout": 60, "audit_probability": 0.2},
        probes={"layers": [1, 3]},
        calibration={"recall": 0.7},
        runtime=runtime,
    )
    config["env"]["success_reward"] = 1  # what a failure earns beside that is no partial credit
    return config


def cue_wins(episode):
    """What the outcome was, or would have been."""
    return episode.first_observation.startswith("l")
