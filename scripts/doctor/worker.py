"""The job's own worker, with methods by which doctor looks at its machine and its engine."""

import asyncio
import gc
import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from ...rollout.runtime.plan import Plan
from ...rollout.runtime.worker import RolloutWorker, WorkerInfo
from .traffic import TEXT, Sample, Traffic, preempting

if TYPE_CHECKING:
    from .machine import Gpu, Process
    from .reference import Change, Gap, Reference

COMPILE_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
ROOM_TO_COMPARE = 6 * 2**30
"""Beside the reference's weights: for the states of a long prompt."""


class ExaminedWorker(RolloutWorker):
    """A worker that doctor can question. It imports torch late, after CUDA_VISIBLE_DEVICES is set."""

    scratch_name: str
    """A folder in each node's TMPDIR. With the compile caches there, doctor's first start is a cold one."""
    _reference: "Reference | None" = None

    @cached_property
    def _scratch(self) -> Path:
        return Path(tempfile.gettempdir(), self.scratch_name)

    async def prepare(self, plan: Plan) -> WorkerInfo:
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        os.environ.update({name: str(self._scratch / name.lower()) for name in COMPILE_CACHES})
        return await super().prepare(plan)

    async def remove_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def measure(self, name: str, *arguments: object) -> Any:
        """Calls a function of machine.py here."""
        from . import machine

        return await asyncio.to_thread(getattr(machine, name), *arguments)

    async def choices(self) -> tuple[str, str]:
        """The device and the engine that it would take."""
        from ...rollout.engines.choice import engine_type
        from ...rollout.engines.devices import find_device

        device = find_device(self._config.engine.device)
        return device, engine_type(self._config, device, find_spec("vllm") is not None)

    async def dtype(self) -> str | None:
        """Return the type that a built-in engine has chosen."""
        engine: Any = self.engine
        if not engine or self._info.engine == "custom":
            return None
        model = engine.llm.model_config if self._info.engine == "vllm" else engine.runner.model
        return str(model.dtype).removeprefix("torch.")

    async def held_gpus(self) -> list["Gpu"]:
        """Return the GPUs that the engine runs on."""
        on_gpu = (await self.choices())[0] == "cuda"
        return await self.measure("gpus", self._config.workers.tensor_parallel) if on_gpu else []

    async def short(self) -> list[Sample]:
        return await self._traffic(()).short()

    async def requests(self, layers: tuple[int, ...]) -> tuple[list[Sample], int | None]:
        """Every kind of request, and how many were preempted; None if none could be."""
        traffic = self._traffic(layers)
        description = await self.describe()
        samples = await traffic.mixed() + await traffic.prefixed()
        samples += await traffic.chunked(int(description.get("prefill_tokens", 2048)))
        async with preempting(self.engine) as preempt:
            if not preempt or self._config.workers.slots < 2:
                return samples, None
            samples += await traffic.preempted(preempt)
            return samples, int((await self.describe())["preemptions"]) - int(description["preemptions"])

    async def speed(self, layers: tuple[int, ...], tokens: int, seconds: float) -> float:
        return await self._traffic(layers).tokens_a_second(bool(layers), tokens, seconds)

    async def compare(self, samples: list[Sample], change: "Change", dtype: str) -> list["Gap"]:
        """Compare samples with transformers on this device. The engine sleeps meanwhile if need be."""
        from .reference import Reference

        reference = self._reference or await asyncio.to_thread(Reference, self._config, self._path, dtype)
        self._reference = reference
        can = self._info.capabilities

        async def fits() -> bool:
            gpus = await self.held_gpus()
            return all(gpu.free > reference.size / len(gpus) + ROOM_TO_COMPARE for gpu in gpus)

        sleeps = not await fits() and can.sleep and can.wake
        if sleeps:
            await self.sleep()
        try:
            devices = [self._info.device if await fits() else "cpu"]
            if devices == ["cuda"]:
                devices = [f"cuda:{index}" for index in range(self._config.workers.tensor_parallel)]
            return await asyncio.to_thread(reference.compare, samples, change, devices)
        finally:
            await self.empty_cache()
            if sleeps:
                await self.wake()

    async def empty_cache(self) -> None:
        import torch

        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    async def die(self) -> None:
        """End this process with no chance to clean up, as when the kernel runs out of memory."""
        os.kill(os.getpid(), signal.SIGKILL)

    async def outliving(self, family: list["Process"], seconds: float) -> list[str]:
        """Name and kill the processes of a killed worker that are still there after `seconds`."""
        from .machine import alive

        deadline = time.monotonic() + seconds
        names = []
        while alive(family) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        for process in alive(family):
            with suppress(psutil.NoSuchProcess):
                names.append(f"{process.name()} ({process.pid})")
                process.kill()
        return names

    def _traffic(self, layers: tuple[int, ...]) -> Traffic:
        if self.engine is None:
            raise RuntimeError("the worker has died since its start")
        return Traffic(self._episode_engine, self._config, self._chat.encode(TEXT), layers)
