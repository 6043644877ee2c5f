"""An engine without a model, for tests of what goes on around it."""

import asyncio
from pathlib import Path

from doomcut.rollout.agent.chat import load_chat
from doomcut.rollout.engines import Generation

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
