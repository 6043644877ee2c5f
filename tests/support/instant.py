"""An engine without a model, for tests of what goes on around it."""

import asyncio
import math
import random
from pathlib import Path

from doomcut.rollout.agent.loading import load_chat
from doomcut.rollout.engines import Generation
from support.unruly import throw

ENGINE = {"type": "custom", "factory": "support.instant:InstantEngine", "device": "cpu"}


class InstantEngine:
    """Dies for good if it finds the file `engine.options.poison`, which it removes."""

    def __init__(self, config, model_path):
        self.reply = load_chat(config, model_path).write("go")
        self.poison, self.dead = Path(config.engine.options.get("poison", "/none")), False

    async def generate(self, request):
        await asyncio.sleep(0.01)
        if self.poison.exists():
            self.poison.unlink()
            self.dead = True
        if self.dead:
            raise RuntimeError("the engine's core is gone")
        return Generation(list(self.reply), [-0.1] * len(self.reply), False, 1, None)

    def release(self, episode_id):
        pass


class ChaosEngine(InstantEngine):
    async def generate(self, request):
        rng = random.Random(request.seed)
        await asyncio.sleep(0.002)
        if rng.random() < 0.02:
            throw(rng)
        ids = [rng.randrange(256) for _ in range(4)] + self.reply[-1:]
        logprob = rng.choice([math.nan, -math.inf]) if rng.random() < 0.05 else -0.1
        return Generation(ids, [logprob] * len(ids), False, 1, None)
