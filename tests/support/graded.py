"""A job that plays in no time: an engine whose activation reads the cue, and rewards in grades."""

import math

import numpy as np

from doomcut.rollout.agent.loading import load_chat
from doomcut.rollout.engines import Generation
from support.envs import Cue, gym_config


class CueEngine:
    """The first turn of the episodes named in `engine.options` has a NaN or an infinity."""

    def __init__(self, config, model_path):
        self.chat, self.faults = load_chat(config, model_path), dict(config.engine.options)
        self.reply = self.chat.write("go")

    async def generate(self, request):
        rng = np.random.default_rng(request.seed)
        states = rng.normal(size=(len(request.layers), 3)).astype(np.float32)
        states[:, 0] += 3 * ("llll" in self.chat.read(request.token_ids))
        logprobs = (-rng.random(len(self.reply))).tolist()
        if (fault := self.faults.pop(request.episode_id, None)) == "logprob":
            logprobs[0] = math.nan
        elif fault == "activation":
            states[:, 1] = math.inf
        return Generation(list(self.reply), logprobs, False, 1, states if request.layers else None)

    def release(self, episode_id):
        pass


class Graded(Cue):
    """It ends with the reward `win` or `loss`. With `tells`, it also says whether that is a success."""

    def __init__(self, win=1.0, loss=0.0, turns=None, tells=False):
        super().__init__()
        self.rewards, self.turns, self.tells = (loss, win), turns, tells

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.left = self.turns or self.left
        return first

    def step(self, action):
        cue, _, done, *_ = super().step(action)
        info = {"success": bool(self.wins)} if done and self.tells else {}
        return cue, self.rewards[int(self.wins)] * done, done, False, info


def graded_config(model, **kwargs):
    config = gym_config(
        model,
        "",
        300,
        kwargs,
        episodes=30,
        engine={"type": "custom", "factory": "support.graded:CueEngine", "device": "cpu"},
        probes={"layers": [1]},
        calibration={"episodes": 150, "splits": 1, "recall": 0.8},
        gate={"timeout": 60},
        wandb={"mode": "disabled"},
    )
    return config | {"env": config["env"] | {"id": "support.graded:Graded"}}


class Wordless(Cue):
    """Its cue has no words for a scorer to read, so only a hidden state reveals the outcome."""

    def reset(self, *, seed=None, options=None):
        cue, info = super().reset(seed=seed)
        self.cue = "." + cue.replace("w", "_").replace("l", " ") + "."
        return self.cue, info


class Erring(Cue):
    """A doomed episode is answered as a failing tool would answer, though each action is accepted."""

    def step(self, action):
        cue, *rest = super().step(action)
        return cue if self.wins else "Error: 404", *rest
