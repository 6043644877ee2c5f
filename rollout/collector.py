"""The Python entry point: start the actors, and collect episodes or groups from them."""

import itertools
import uuid
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, closing
from os import PathLike
from typing import Any, Self, get_args

from ..calibration import Cascade
from .cluster import connected, worker_resources
from .config_files import ConfigSource, load_config
from .dispatcher import Dispatcher, last_line
from .metrics import Meter, Metrics
from .policy import conditions, inspect_policy
from .scorer import ProbeScorer, scorer_of
from .types import Episode, EpisodeSpec, Group, Mode
from .worker import GatePlan, RolloutWorker

CascadeSource = Cascade | str | PathLike[str] | None


class Collector:
    """Plays episodes on Ray workers, and aborts those that a cascade flags.

    Making one checks the config and the cascade; entering it as a context manager loads the model. To go on
    from an earlier collector with the same seed, pass that one's `next_visit` as `first_visit`.
    """

    def __init__(self, config: ConfigSource, cascade: CascadeSource = None, *, first_visit: int = 0) -> None:
        self.config = load_config(config)
        self.policy = inspect_policy(self.config)
        self.model_path = self.policy.source
        self.conditions = conditions(self.config, self.policy)
        self.next_visit = first_visit
        self.meter = Meter(self.config, devices=0)
        self._devices: float = 0
        self._cleanup = ExitStack()
        self._workers: list[Any] = []
        self._scorer: Any = None
        self._plan: GatePlan | None = None
        self._dispatcher: Dispatcher | None = None
        self.cascade: Cascade | None = None
        self.mode: Mode = "off"
        self.set_gate(cascade)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Connect to Ray and load the model on every worker, unless that has been done."""
        if self._workers:
            return
        config = self.config
        if config.model.warm_start:
            from .warm_start import warm_started

            self.model_path = str(warm_started(config, self.policy.identity))
        try:
            private = self._cleanup.enter_context(connected(config.ray.address))
            import ray

            share = worker_resources(config, ray.cluster_resources(), private)
            options = {
                "num_cpus": share.cpus,
                "num_gpus": share.gpus,
                "max_concurrency": 2 * config.workers.slots + 8,
            }
            for _ in range(config.workers.count):
                self._workers.append(
                    self._actor(RolloutWorker, options, config, self.model_path, share.threads)
                )
            devices = self._await("a worker", [worker.device.remote() for worker in self._workers])
            self._devices = sum(1 if device == "cpu" else share.gpus or 1 for device in devices)
            self.reset_metrics()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancel what is playing, end the actors, and shut Ray down if this collector started it."""
        with self._cleanup:
            self._stop_playing()
            self._workers, self._scorer, self._plan = [], None, None

    def set_gate(self, cascade: CascadeSource, mode: Mode | None = None) -> None:
        """Use another cascade, or none, from the next collection on. `mode` overrides `gate.mode`."""
        if cascade is not None and not isinstance(cascade, Cascade):
            cascade = Cascade.load(cascade)
        mode = mode or self.config.gate.mode or ("abort" if cascade else "shadow")
        if mode not in get_args(Mode):
            raise ValueError(f"the mode must be off, shadow or abort, not {mode!r}")
        if cascade:
            scorer_of(cascade)
            cascade.check_conditions(self.conditions)
        elif mode == "abort":
            raise ValueError("gate.mode=abort needs a cascade; make one with `doomcut calibrate`")
        self._stop_playing()
        self.cascade, self.mode, self._plan = cascade, mode, None

    def groups(self, tasks: Iterable[str], size: int = 8) -> Generator[Group, None, None]:
        """`size` episodes of each task, in their order, so that stopping early favours no kind of episode.

        Later tasks start as slots come free. Leaving the loop cancels them.
        """
        if size < 1 or isinstance(tasks, str):
            raise ValueError("groups() takes a list of task names, and a size of at least 1")
        if isinstance(tasks, Sized):
            self.config.env.check_tasks(list(tasks))

        def specs() -> Iterator[EpisodeSpec]:
            for task in tasks:
                self.config.env.check_tasks([task])
                visit, self.next_visit = self.next_visit, self.next_visit + 1
                yield from (EpisodeSpec(task, visit, sample, self.config.seed) for sample in range(size))

        def gathered() -> Generator[Group, None, None]:
            with closing(self.play(specs(), in_order=True)) as episodes:
                while members := tuple(itertools.islice(episodes, size)):
                    yield Group(members[0].spec.visit, members[0].spec.task, members)

        return gathered()

    def play(self, specs: Iterable[EpisodeSpec], in_order: bool = False) -> Generator[Episode, None, None]:
        """Play exactly these episodes. Unless `in_order`, they come as they finish: the short ones first."""
        if not self._workers:
            raise RuntimeError("the collector is not running; use it in a `with` block")
        self._stop_playing()
        self._plan = self._plan or self._start_gate()
        self._dispatcher = dispatcher = Dispatcher(
            self._workers, self.config.workers, self._plan, specs, self.meter
        )
        try:
            yield from dispatcher.episodes(in_order)
        finally:
            dispatcher.stop()

    def metrics(self) -> Metrics:
        """Totals since the start or `reset_metrics`, ready for `wandb.log`."""
        return self.meter.snapshot()

    def reset_metrics(self) -> None:
        self.meter = Meter(self.config, self._devices)

    def _stop_playing(self) -> None:
        if self._dispatcher:
            self._dispatcher.stop()
            self._dispatcher = None

    def _start_gate(self) -> GatePlan:
        import ray

        if self._scorer:
            ray.kill(self._scorer)
            self._scorer = None
        if self.mode == "off":
            return GatePlan()
        if self.cascade is None:
            return GatePlan(layers=self.policy.layers)
        name, layer = f"doomcut-scorer-{uuid.uuid4().hex}", scorer_of(self.cascade).layer
        self._scorer = self._actor(ProbeScorer, {"name": name, "num_cpus": 0}, self.cascade)
        self._await("the scorer", [self._scorer.ready.remote()])
        audit_probability = self.config.gate.audit_probability if self.mode == "abort" else 1.0
        return GatePlan(name, () if layer is None else (layer,), audit_probability)

    def _actor(self, kind: type, options: dict[str, Any], *arguments: Any) -> Any:
        import ray

        actor: Any = ray.remote(kind).options(max_restarts=-1, **options).remote(*arguments)
        self._cleanup.callback(ray.kill, actor)
        return actor

    def _await(self, what: str, calls: list[Any]) -> list[Any]:
        import ray
        from ray.exceptions import GetTimeoutError, RayError

        seconds = self.config.workers.start_timeout
        try:
            return ray.get(calls, timeout=seconds)
        except GetTimeoutError:
            free = {
                name: amount for name, amount in ray.available_resources().items() if name in ("CPU", "GPU")
            }
            raise RuntimeError(
                f"{what} did not start in {seconds:g} s; the cluster has free: {free}"
            ) from None
        except RayError as error:
            raise RuntimeError(f"{what} failed to start: {last_line(error)}") from error
