"""A collector's actors on a Ray cluster: placing them, calling them with a deadline, and ending them."""

import logging
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ...calibration import Cascade
from ..config import Config
from ..scorer import ProbeScorer
from .folders import Folder
from .placement import seat_workers
from .plan import Plan
from .recovery import RESTARTS, last_line, running_again
from .worker import RolloutWorker, WorkerInfo

log = logging.getLogger(__name__)

CLOSE_SECONDS = 20.0
PATIENCE_SECONDS = 10.0
"""After this long, the user is told what the workers are waiting for."""


class Fleet:
    def __init__(self, config: Config, private: bool, cleanup: ExitStack) -> None:
        """Everything that it starts is ended by `cleanup`."""
        import ray

        self._config = config
        self.scorers: list[Any] = []
        self.workers: list[Any] = []
        self.info: list[WorkerInfo] = []
        self.seats = seat_workers(
            config, [node["Resources"] for node in ray.nodes() if node["Alive"]], private
        )
        strategies = self._reserve(cleanup)
        cleanup.callback(self._end)
        for seat, strategy in zip(self.seats, strategies, strict=True):
            concurrency = 2 * config.workers.slots + 8
            options = {"num_cpus": seat.cpus, "num_gpus": seat.gpus, "max_concurrency": concurrency}
            self.workers.append(
                start_actor(RolloutWorker, options | {"scheduling_strategy": strategy}, config, seat)
            )

    @property
    def devices(self) -> float:
        """The number of GPUs in use, or of workers on a CPU."""
        size = self._config.workers.tensor_parallel
        pairs = zip(self.seats, self.info, strict=True)
        return sum(seat.share * size if info.device == "cuda" else 1 for seat, info in pairs)

    def start(self, plan: Plan) -> None:
        # vLLM sizes its cache by watching a GPU's free memory, so those that share one must take turns.
        shared = self.seats[0].share < 1 and self._config.engine.type != "transformers"
        for batch in [[worker] for worker in self.workers] if shared else [self.workers]:
            self.info += self.wait("starting a worker", [worker.prepare.remote(plan) for worker in batch])
        for seat, info in zip(self.seats, self.info, strict=True):
            if (seat.gpus or seat.devices) and info.device != "cuda":
                log.warning(
                    "Worker %d runs on the CPU: torch cannot use GPU %s", seat.index, ",".join(info.gpus)
                )

    def deliver(self, path: Path) -> Folder:
        """The folder goes through the object store only if some worker does not see it."""
        folder = Folder.at(path)
        return folder if all(self.call("finding a folder", "sees", folder)) else folder.packed()

    def start_scorers(self, cascade: Cascade | None) -> tuple[str, ...]:
        return self.replace_scorers(ProbeScorer if cascade else None, cascade)

    def replace_scorers(self, kind: type | None, *arguments: Any) -> tuple[str, ...]:
        """The names of the new replicas, each on the node of the first worker that it serves."""
        import ray

        while self.scorers:
            ray.kill(self.scorers.pop())
        names = tuple(
            f"doomcut-scorer-{uuid.uuid4().hex}" for _ in range(self._config.gate.replicas if kind else 0)
        )
        for name, info in zip(names, self.info, strict=False):
            options = {"name": name, "num_cpus": 0, "scheduling_strategy": _on_node(info.node, soft=True)}
            assert kind is not None
            self.scorers.append(start_actor(kind, options, *arguments))
        self.wait("starting the scorer", [scorer.ready.remote() for scorer in self.scorers])
        return names

    def call(self, what: str, method: str, *arguments: Any) -> list[Any]:
        """On every worker. One that is restarting is waited for."""
        from ray.exceptions import RayActorError

        def answer(worker: Any, call: Any, restarts: int = RESTARTS) -> Any:
            try:
                return self.wait(what, [call])[0]
            except RuntimeError as error:
                if not (restarts and isinstance(error.__cause__, RayActorError)):
                    raise
            self.wait(what, [running_again(worker)])
            return answer(worker, getattr(worker, method).remote(*arguments), restarts - 1)

        calls = [getattr(worker, method).remote(*arguments) for worker in self.workers]
        return list(map(answer, self.workers, calls))

    def wait(self, what: str, calls: list[Any]) -> list[Any]:
        import ray
        from ray.exceptions import GetTimeoutError, RayError

        seconds = self._config.workers.start_timeout
        try:
            return ray.get(calls, timeout=seconds)
        except GetTimeoutError:
            raise RuntimeError(f"{what} took over workers.start_timeout={seconds:g} s") from None
        except RayError as error:
            raise RuntimeError(f"{what} failed: {last_line(error)}") from error

    def _reserve(self, cleanup: ExitStack) -> list[Any]:
        """Each worker's scheduling strategy. A placement group gets all its bundles or none."""
        import ray
        from ray.util.placement_group import placement_group, remove_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        count, seat = len(self.seats), self.seats[0]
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
        import ray

        if closing := [worker.close.remote() for worker in self.workers[: len(self.info)]]:
            ray.wait(
                closing, num_returns=len(closing), timeout=CLOSE_SECONDS
            )  # vLLM has processes of its own
        for actor in self.workers + self.scorers:
            ray.kill(actor)


def start_actor(kind: type, options: dict[str, Any], *arguments: Any) -> Any:
    """The arguments travel inside the class, which Ray keeps. Large ones would go to the object store, and be
    gone by the time the actor restarts.
    """
    import ray

    def start(self: Any) -> None:
        kind.__init__(self, *arguments)

    bound = type(kind.__name__, (kind,), {"__init__": start, "__module__": __name__})
    return ray.remote(bound).options(max_restarts=-1, **options).remote()


def _on_node(node: str, soft: bool) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=soft)
