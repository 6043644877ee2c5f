"""A collector's actors: placing them, calling them with a deadline, and ending them."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ...envs.hosting.processes import end_idle_processes
from ..config import Config
from ..gating.batches import GateBatch
from .actors import CLOSE_SECONDS, Actor, ActorError, LocalActor, LoopThread, RayActor
from .cluster import connected
from .folders import Folder
from .placement import Seat, seat_workers
from .plan import Plan
from .recovery import ends_within, through_restarts
from .shared_gate import ScorerActor
from .worker import RolloutWorker, WorkerInfo

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10.0
"""After this long, the user is told what the workers are waiting for, or that one is left out."""


class _AbsentError(Exception):
    """A worker is not waited for any longer."""


class WorkerPool:
    def __init__(self, config: Config, cleanup: ExitStack) -> None:
        """Reserve the workers. Everything that the pool starts is ended by `cleanup`."""
        self._config = config
        self._local = config.runtime == "local"
        self.scorers: list[Actor] = []
        self.workers: list[Actor] = []
        self.info: list[WorkerInfo] = []
        self._thread = LoopThread()
        cleanup.callback(self._thread.close)
        if self._local:
            self.seats = [Seat(index=0, threads=0, cpus=0, gpus=0)]
            cleanup.callback(self._end)
            self.workers.append(LocalActor(RolloutWorker(config, self.seats[0])))
            return
        private = cleanup.enter_context(connected(config.ray.address))
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.seats = seat_workers(config, nodes, private)
        strategies = self._reserve(cleanup)
        cleanup.callback(self._end)
        for seat, strategy in zip(self.seats, strategies, strict=True):
            options = {
                "num_cpus": seat.cpus,
                "num_gpus": seat.gpus,
                "scheduling_strategy": strategy,
                "max_concurrency": 2 * config.workers.slots + 8,
            }
            self.workers.append(RayActor.start(RolloutWorker, options, config, seat))

    @property
    def devices(self) -> float:
        """The number of GPUs in use, or of workers on a CPU."""
        size = self._config.workers.tensor_parallel
        pairs = zip(self.seats, self.info, strict=True)
        return sum(seat.share * size if info.device == "cuda" else 1 for seat, info in pairs)

    def start(self, plan: Plan) -> None:
        # vLLM sizes its cache by watching a GPU's free memory, so those that share one must take turns.
        shared = self.seats[0].share < 1 and self._config.engine.type != "transformers"
        for workers in self.waves(one_at_a_time=shared):
            calls = [(worker, plan) for worker in workers]
            self.info += self.call_each("starting a worker", "prepare", calls)

    def waves(self, one_at_a_time: bool) -> list[list[Actor]]:
        """Return the workers as groups to call one after another."""
        if one_at_a_time:
            return [[worker] for worker in self.workers]
        return [self.workers]

    def deliver(self, path: Path) -> Folder:
        """Make a folder available. It goes through the object store only if some worker does not see it."""
        folder = Folder.at(path)
        seen = self.call("finding a folder", "sees", folder)
        return folder if sum(seen) == len(self.workers) else folder.packed()

    def start_scorers(self, count: int, part: GateBatch | None = None) -> tuple[Actor, ...]:
        """Start scorers in place of any that run, each on the node of the first worker that it serves.

        Each holds `part` from its start, and again after a restart.
        """
        while self.scorers:
            self.scorers.pop().kill()
        for info in self.info[:count]:
            if self._local:
                self.scorers.append(LocalActor(ScorerActor(part)))
            else:
                options: dict[str, object] = {"scheduling_strategy": _on_node(info.node, soft=True)}
                self.scorers.append(RayActor.start(ScorerActor, options, part))
        self.call_each("starting the gate", "ready", [(scorer,) for scorer in self.scorers])
        return tuple(self.scorers)

    def call(self, what: str, method: str, *arguments: object) -> list[Any]:
        """Call a method of every worker. `what` names the action in an error."""
        return self.call_each(what, method, [(worker, *arguments) for worker in self.workers])

    def call_each(
        self, what: str, method: str, calls: Sequence[tuple[Any, ...]], all_needed: bool = False
    ) -> list[Any]:
        """Make `calls`, each an actor and its arguments. An actor that is restarting is waited for.

        Unless `all_needed`, a worker that stays away, as when its node is lost, gives no answer. It catches
        up by the plan if it comes back. The start needs them all, and so does a transfer between GPUs.
        """
        all_needed |= len(self.info) < len(self.workers) or bool(self._config.engine.weight_transfer)
        seconds = self._config.workers.start_timeout

        async def answer(actor: Actor, *arguments: object) -> list[Any]:
            back = actor.running if all_needed or actor in self.scorers else partial(self._back, actor)
            try:
                answered = await through_restarts(partial(actor.call, method, *arguments), back)
            except _AbsentError:
                return []
            return [answered]

        async def answers() -> list[Any]:
            found = await asyncio.wait_for(asyncio.gather(*(answer(*call) for call in calls)), seconds)
            return [each for some in found for each in some]

        try:
            return self._thread.submit(answers()).result()
        except TimeoutError:
            raise RuntimeError(f"{what} took over workers.start_timeout={seconds:g} s") from None
        except ActorError as error:
            raise RuntimeError(f"{what} failed: {error}") from error

    async def _back(self, worker: Actor) -> None:
        running = asyncio.ensure_future(worker.running())
        try:
            if not worker.absent and not await ends_within(running, PATIENCE_SECONDS):
                log.warning(
                    "Worker %d is not running; the others go on without it", self.workers.index(worker)
                )
                worker.absent = True
            if worker.absent and not all(each.absent for each in self.workers):
                raise _AbsentError
            await running
        finally:
            running.cancel()

    def _reserve(self, cleanup: ExitStack) -> list[object]:
        """Return each worker's scheduling strategy. A placement group gets all its bundles or none."""
        import ray
        from ray.util.placement_group import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        count = len(self.seats)
        seat = self.seats[0]
        bundle = {name: amount for name, amount in (("CPU", seat.cpus), ("GPU", seat.gpus)) if amount}
        if not bundle:
            return [_on_node(ray.get_runtime_context().get_node_id(), soft=False)] * count
        group = placement_group([dict(bundle) for _ in range(count)], self._config.workers.placement.upper())
        cleanup.callback(remove_placement_group, group)

        def shortage() -> str:
            free = ray.available_resources()
            return ", ".join(
                f"{count * bundle[name]:g} {name} ({free.get(name, 0):g} free)" for name in bundle
            )

        seconds = self._config.workers.start_timeout
        if not group.wait(min(seconds, PATIENCE_SECONDS)):
            log.warning("Waiting for the cluster to offer %s", shortage())
            if not group.wait(max(0, seconds - PATIENCE_SECONDS)):
                raise RuntimeError(f"in {seconds:g} s, the cluster did not offer {shortage()}")
        return [PlacementGroupSchedulingStrategy(group, index) for index in range(count)]

    def _end(self) -> None:
        # vLLM has processes of its own.
        wait([worker.send("close") for worker in self.workers[: len(self.info)]], CLOSE_SECONDS)
        for actor in self.workers + self.scorers:
            actor.kill()
        if self._local:
            end_idle_processes()


def _on_node(node: str, soft: bool) -> object:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=soft)
