"""A rollout worker: one engine, and many episodes at once. It runs as an actor.

torch is imported only inside methods, because the driver imports this module and has no use for it.
"""

import asyncio
import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from ...envs.cache import cache_folder
from ..agent.episode import Gating, run_episode
from ..agent.loading import load_chat
from ..config import Config
from ..config.policy import pinned
from ..engines import Capabilities, Engine, ManagedEngine
from ..engines.base import Description
from ..types import Episode, EpisodeSpec
from .folders import Folder
from .placement import Seat
from .plan import GatePlan, Plan, Weights
from .process import become_worker, collect_garbage_seldom
from .shared_gate import ScorerClient
from .transport import Orders, Tray

if TYPE_CHECKING:
    from ..engines.hf.engine import TransformersEngine
    from ..engines.vllm.engine import VllmEngine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerInfo:
    """Where a worker runs, and on what."""

    node: str
    """Ray's id of its node, or `local`."""
    engine: str
    """`vllm`, `transformers` or `custom`."""
    device: str
    """`cuda`, `mps` or `cpu`."""
    gpus: tuple[str, ...]
    """The entries of its `CUDA_VISIBLE_DEVICES`."""
    capabilities: Capabilities = Capabilities()
    """What its engine can do."""


class RolloutWorker:
    def __init__(self, config: Config, seat: Seat) -> None:
        self._own_process = config.runtime == "ray"
        if self._own_process:
            become_worker(seat.devices)
        self._config = config
        self._seat = seat
        self._preparing = asyncio.Lock()
        self._plan: Plan | None = None
        self.engine: Engine | None = None
        self._weights: str | None = Weights().key
        """None while an update is half done."""
        self._gate_engines: list[TransformersEngine] = []
        """The observer and the judge's engine, where the gate needs them."""
        self._gate: GatePlan | None = None
        self._tray = Tray()

    async def sees(self, folder: Folder) -> bool:
        return await asyncio.to_thread(folder.is_here)

    async def prepare(self, plan: Plan) -> WorkerInfo:
        """Do whatever is still to be done: load the model, its latest weights, and the gate."""
        async with self._preparing:
            if plan != self._plan:
                self._plan = None
                if self.engine is None:
                    await self._start(plan)
                if plan.weights.key != self._weights:
                    await self._load(plan.weights)
                if plan.gate != self._gate:
                    await self._load_gate(plan.gate)
                self._plan = plan
        return self._info

    async def exchange(self, orders: Orders) -> dict[int, Episode]:
        """Start these episodes, and return those that have finished as soon as there is one."""
        self._tray.follow(orders)
        await self.prepare(orders.plan)
        for number, spec in orders.specs.items():
            self._tray.start(number, spec, self._run(spec, orders.plan))
        return await self._tray.fetch()

    async def hurry(self) -> None:
        """Make `exchange` return now, because the driver has more to start."""
        self._tray.hurry()

    async def cancel(self) -> None:
        """End every episode in progress; each still returns its record."""
        self._tray.cancel()

    async def describe(self) -> Description:
        """Return the engine's description, which is empty for a custom engine that has none."""
        return await self._engines[0].describe() if hasattr(self.engine, "describe") else {}

    async def sleep(self) -> None:
        for engine in self._engines:
            await engine.sleep()

    async def wake(self) -> None:
        for engine in self._engines:
            await engine.wake()

    async def gpus(self, plan: Plan) -> list[str | None]:
        """Return the GPUs of its vLLM, which is started if this worker has just restarted."""
        if not self.engine:
            await self.prepare(replace(plan, weights=Weights()))
        return await self._vllm.llm.collective_rpc("doomcut_gpu")

    async def begin_transfer(self, plan: Plan) -> bool:
        """Return whether it has yet to join the transfer's group, as after a restart."""
        if not self.engine:
            await self.prepare(replace(plan, weights=Weights()))
        self._plan = None
        self._weights = None
        return await self._vllm.begin_transfer()

    async def transfer(self, method: str, arguments: dict[str, object]) -> None:
        await self._vllm.llm.collective_rpc(method, kwargs=arguments)

    async def end_transfer(self, key: str) -> None:
        await self._vllm.end_transfer()
        self._weights = key

    async def close(self) -> None:
        for engine in self._engines:
            if hasattr(engine, "close"):
                engine.close()

    @property
    def _engines(self) -> list[ManagedEngine]:
        """The driver has checked their capabilities."""
        return [cast(ManagedEngine, engine) for engine in (self.engine, *self._gate_engines) if engine]

    @property
    def _vllm(self) -> "VllmEngine":
        return cast("VllmEngine", self.engine)

    async def _run(self, spec: EpisodeSpec, plan: Plan) -> Episode:
        config = self._config
        episode = await run_episode(
            spec,
            suite=config.env,
            chat=self._chat,
            engine=self._episode_engine,
            limits=config.limits,
            gating=self._gating,
            timeout=config.workers.episode_timeout,
            constrain=config.sampling.constrain,
            close_timeout=config.workers.close_timeout,
        )
        if episode.error and self._own_process and getattr(self.engine, "dead", False):
            log.error("The engine has died, so its worker restarts: %s", episode.error)
            try:
                await self.close()
            finally:
                os._exit(1)
        prices = self._engines[0].token_seconds() if self._info.capabilities.token_seconds else None
        return replace(
            episode, policy_version=plan.weights.version, worker=self._seat.index, token_seconds=prices
        )

    async def _start(self, plan: Plan) -> None:
        import torch
        from transformers.utils.logging import disable_progress_bar

        from ..engines.choice import start_engine
        from ..engines.devices import find_device

        config = self._config
        seat = self._seat
        # A custom engine may reach its GPU without torch.
        expects_gpu = bool(seat.gpus or seat.devices) and config.engine.type != "custom"
        find_device(config.engine.device, expects_gpu)
        await asyncio.to_thread(self._check_environment, plan)
        node = "local"
        if self._own_process:
            import ray

            node = ray.get_runtime_context().get_node_id()
            torch.set_num_threads(self._seat.threads)
        disable_progress_bar()
        model = plan.model
        source = model if isinstance(model, str) else await asyncio.to_thread(model.fetch, cache_folder())
        self._path = await asyncio.to_thread(pinned, self._config, source)
        self._chat = load_chat(self._config, self._path)
        if plan.weights.lora_rank > (config.engine.lora_rank or 0):
            engine = config.engine.model_copy(update={"lora_rank": plan.weights.lora_rank})
            config = config.model_copy(update={"engine": engine})
        self.engine, kind, device = await start_engine(config, self._path, plan.tapped, seat.share)
        gpus = tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        self._info = WorkerInfo(
            node=node, engine=kind, device=device, gpus=gpus, capabilities=Capabilities.of(self.engine)
        )
        if self._own_process:
            collect_garbage_seldom()

    def _check_environment(self, plan: Plan) -> None:
        self._config.env.check_available()
        rules = self._config.env.rules()
        for key, value in (plan.rules or {}).items():
            if rules[key] != value:
                raise ValueError(f"env.{key} is {rules[key]!r} on a worker, but {value!r} on the driver")

    async def _load(self, weights: Weights) -> None:
        from ..weights.files import WeightFiles

        if weights.transferred:
            raise RuntimeError(f"a worker has lost version {weights.version} of the weights; send them again")
        with ExitStack() as copy:
            files = WeightFiles(self._path)
            if weights.folder:
                path = await asyncio.to_thread(copy.enter_context, weights.folder.borrowed(weights.key))
                files = WeightFiles(self._path, path) if weights.is_adapter else WeightFiles(path)
            self._weights = None
            await self._engines[0].load_weights(files)
        self._weights = weights.key

    async def _load_gate(self, plan: GatePlan) -> None:
        from ..engines.observer import ObservedEngine, load_observer

        assert self.engine
        self._gate = None
        while self._gate_engines:
            self._gate_engines.pop().close()
        self._episode_engine = self.engine
        if plan.layers and self._config.engine.activations == "observer":
            observer = await asyncio.to_thread(load_observer, self._config, self._path, max(plan.layers))
            self._gate_engines.append(observer)
            self._episode_engine = ObservedEngine(self.engine, observer)
        judge = None
        if plan.judge:
            from ..agent.judge import Judge

            judge = await asyncio.to_thread(Judge, plan.judge, self._config)
            self._gate_engines.append(judge.engine)
        scorer = None
        if plan.scorers:
            actor = plan.scorers[self._seat.index % len(plan.scorers)]
            scorer = ScorerClient(actor, self._config.gate.timeout)
        self._gating = Gating(
            scorer=scorer,
            setup=plan.setup,
            judge=judge,
            every_tokens=plan.every_tokens,
            errors_by_status=plan.errors_by_status,
        )
        self._gate = plan
