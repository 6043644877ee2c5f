"""The job under examination. What a check needs of it starts on first use, so any check can be first."""

import asyncio
import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from ...rollout import Collector, Config
from ...rollout.config.policy import Policy, inspect_policy
from ...rollout.runtime import worker_pool
from ...rollout.runtime.actors import Actor
from ...rollout.runtime.cluster import connected
from ...rollout.runtime.worker_pool import WorkerPool
from .lines import Skip
from .traffic import Sample
from .worker import ExaminedWorker

if TYPE_CHECKING:
    from .reference import Change, Gap


@dataclass(frozen=True)
class Compared:
    worker: int
    sample: Sample
    gap: "Gap"


class Job:
    def __init__(
        self, config: Config, scratch: Path, allow: Callable[[float], None] = lambda _: None
    ) -> None:
        """`allow` restarts the running check's time limit, with so many seconds or 0 for the usual."""
        self.scratch = scratch
        self.allow = allow
        # Fine-tuning changes nothing that is checked, and one turn shows that an episode can be run.
        self.config = _with(
            config,
            model={"warm_start": None},
            limits={"turns": 1, "retries": 0},
            gate={"mode": "off" if config.gate.mode == "off" else "shadow"},
        )
        self.failed: set[str] = set()
        """The checks that have failed so far."""
        self.spoilt = False
        """Whether the workers must be ended before the next check."""
        self.kept: dict[str, Any] = {}
        """What one check leaves for the next, until the workers stop."""
        self._connection = ExitStack()
        self._workers = ExitStack()
        self._connected = False
        self._idle: WorkerPool | None = None
        self._collector: Collector | None = None

    @cached_property
    def policy(self) -> Policy:
        return inspect_policy(self.config)

    @cached_property
    def skeleton(self) -> Any:
        """The model without its weights."""
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        shape = AutoConfig.from_pretrained(self.policy.source, **self.config.model.loading)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                shape, trust_remote_code=self.config.model.trust_remote_code
            )

    @property
    def quantised(self) -> bool:
        stored = getattr(self.skeleton.config, "quantization_config", None)
        return bool(stored or self.config.engine.options.get("quantization"))

    @property
    def weight_bytes(self) -> int:
        """A quantised model counts at 4 bits, the least that it may take. 0 if the model cannot be read."""
        if "model" in self.failed:
            return 0
        each = 4 if self.policy.dtype == "float32" else 2
        if self.quantised:
            each = 0.5
        return int(self.skeleton.num_parameters() * each)

    def served_bytes(self, engine: str, on_gpu: bool) -> int:
        """Left to choose, vLLM runs a float32 checkpoint in 16 bits on a GPU."""
        size = self.weight_bytes
        chooses = engine == "vllm" and on_gpu and self.config.model.dtype == "auto"
        return min(size, 2 * self.skeleton.num_parameters()) if size and chooses else size

    @property
    def layers(self) -> tuple[int, ...]:
        return () if self.config.gate.mode == "off" else self.policy.layers

    def idle_workers(self) -> WorkerPool:
        """Place workers as the job would, without a model. If that has failed, this process stands in."""
        if not self._idle:
            self.stop()
            config = self.config
            if "workers" in self.failed:
                config = config.model_copy(update={"runtime": "local"})
            with self._examined(config):
                self._idle = WorkerPool(config, self._workers)
        return self._idle

    def collector(self, **changes: dict[str, object]) -> Collector:
        """The one that runs, or else a new one with these `changes` to its config."""
        return self._collector or self.start(**changes)

    def start(self, **changes: dict[str, object]) -> Collector:
        """A new collector, in place of the last."""
        self.stop()
        self.allow(self.config.workers.start_timeout)
        collector = Collector(_with(self.config, **changes))
        with self._examined(self.config):
            self._workers.enter_context(collector)
        list(collector.play([]))  # loads the observer, if there is one
        self._collector = collector
        self.allow(0)
        return collector

    @property
    def pool(self) -> WorkerPool:
        """The workers of the running collector."""
        return self.collector().pool

    def compare(self, samples: list[list[Sample]], change: "Change" = "none") -> list[Compared]:
        """Each worker's samples against transformers, which runs on the first worker."""
        flat = [(worker, sample) for worker, own in enumerate(samples) for sample in own]
        arguments = [sample for _, sample in flat], change, self.dtype
        try:
            [gaps] = ask(self.pool.workers[:1], "compare", *arguments)
        except RuntimeError as error:
            if self.quantised and "ImportError" in str(error):
                raise Skip(f"transformers cannot load this quantised model to compare: {error}") from None
            raise
        return [Compared(*pair, gap) for pair, gap in zip(flat, gaps, strict=True)]

    @property
    def dtype(self) -> str:
        """The type that the engines run in. A custom engine is taken to follow `model.dtype`."""
        plain = self.config.model.dtype == "auto" and self.collector().workers[0].device != "cuda"
        return ask(self.pool.workers[:1], "dtype")[0] or ("float32" if plain else self.policy.dtype)

    def stop(self) -> None:
        """End the workers, and stay connected."""
        self._idle = self._collector = None
        self.spoilt = False
        self.kept.clear()
        self._workers.close()
        if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
            gc.collect()  # under runtime=local, the last engine was in this process
            sys.modules["torch"].cuda.empty_cache()

    def close(self) -> None:
        with self._connection:
            if self.config.ray.address and self._connected:
                with suppress(Exception):
                    ask(self.idle_workers().workers, "remove_scratch")
            self.stop()

    def _examined(self, config: Config) -> Any:
        """While this is entered, a new pool's workers are doctor's subclass."""
        if config.runtime == "ray" and not self._connected:
            self._connection.enter_context(connected(config.ray.address))
            self._connected = True
        kind = type("ExaminedWorker", (ExaminedWorker,), {"scratch_name": self.scratch.name})
        return patch.object(worker_pool, "RolloutWorker", kind)


def ask(workers: Sequence[Actor], method: str, *arguments: object) -> list[Any]:
    """Unlike a pool's `call`, this does not try again on a worker that dies, which would hide the death."""

    async def answers() -> list[Any]:
        return await asyncio.gather(*(worker.call(method, *arguments) for worker in workers))

    return asyncio.run(answers())


def _with(config: Config, **sections: dict[str, object]) -> Config:
    changed = {name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    return config.model_copy(update=changed)
