"""The transformers engine with one fault, named by `engine.options.fault`, for doctor to find."""

import asyncio
import ctypes
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from doomcut.rollout.engines.hf.engine import TransformersEngine, load_model


class Broken(TransformersEngine):
    def __init__(self, config, model_path):
        options = config.engine.options
        self.faults, self.folder = options["fault"].split(" and "), Path(options["folder"])
        self.first = self.claim("started")
        """Whether no engine was made before it, in any process."""
        if self.has("cannot start") or (self.has("cannot start again") and not self.first):
            raise OSError(f"no answer from {options.get('server')} for {options.get('api_key')}")
        if self.has("leaves a process"):
            child = subprocess.Popen(
                [sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True
            )
            (self.folder / f"child-{child.pid}").touch()
        super().__init__(load_model(model_path, "cpu"), config.workers.slots, config.sampling, config.engine)
        self.updates = 0

    def has(self, fault):
        return fault in self.faults

    def claim(self, name):
        try:
            (self.folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    async def describe(self):
        return await super().describe() | ({"kv_tokens": 100} if self.has("small cache") else {})

    async def generate(self, request):
        if self.has("wrong layer") or (self.has("wrong layer when warm") and not self.first):
            request = replace(request, layers=tuple(max(1, layer - 1) for layer in request.layers))
        if self.has("short replies"):
            request = replace(request, max_tokens=min(request.max_tokens, 3))
        if self.has("slow tap") and request.layers:
            time.sleep(0.15)
        generation = await super().generate(request)
        hit, chunked = len(request.token_ids) - generation.prefilled_tokens, generation.prefilled_tokens
        if (
            self.has("wrong logprobs")
            or (self.has("wrong logprobs when warm") and not self.first)
            or (self.has("wrong after a prefix hit") and hit > 100)
            or (self.has("wrong when chunked") and chunked > self._full_size[1])
        ):
            return replace(generation, logprobs=[each - 0.05 for each in generation.logprobs])
        return replace(generation, activations=None) if self.has("no tap") else generation

    def _shed(self, step, cause):
        if self.has("wrong after a preemption"):
            for sequence in self.scheduler.sequences.values():
                sequence.token_ids[0] += 1
        super()._shed(step, cause)

    async def sleep(self):
        if self.has("crashes asleep"):
            ctypes.string_at(0)
        await super().sleep()

    async def wake(self):
        await super().wake()
        if self.has("forgets asleep"):
            with torch.inference_mode():
                self.runner.model.model.norm.weight.zero_()

    async def load_weights(self, files):
        self.updates += 1
        if self.has("update hangs") and not files.adapter:
            await asyncio.Event().wait()
        if (
            self.has("drops updates")
            or (self.has("drops adapters") and files.adapter)
            or (self.has("one drops updates") and self.claim("dropped"))
            or (self.has("drops the second update") and self.updates == 2)
        ):
            return
        if self.has("keeps its cache"):
            await asyncio.wrap_future(self._thread.submit(self.runner.load, files))
        else:
            await super().load_weights(files)


class Bare:
    """The least that an engine may be."""

    def __init__(self, config, model_path):
        engine = Broken(config, model_path)
        self.generate, self.release = engine.generate, engine.release
