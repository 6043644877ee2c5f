"""The collector: it runs episodes on workers of its own, and aborts those that a cascade flags."""

import itertools
import logging
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from ..calibration import Cascade
from .config.files import ConfigSource, load_config
from .config.policy import check_conditions, conditions, inspect_policy
from .config.secrets import cascade_without_secrets
from .engines.custom import check_factory
from .gating import Gate
from .gating.policy import scorer_of
from .gating.types import Metrics, Mode, SessionSetup
from .metrics.meter import Meter
from .runtime.dispatcher import Dispatcher
from .runtime.plan import GatePlan, Plan
from .runtime.worker_pool import WorkerPool
from .types import Episode, EpisodeSpec, Group

if TYPE_CHECKING:
    from .runtime.weight_updater import WeightUpdater
    from .weights.sources import WeightSource

log = logging.getLogger(__name__)

CascadeSource = Cascade | str | PathLike[str] | None


def release_gpu_cache() -> None:
    """Hand back the GPU memory that a trainer in this process has freed, which torch keeps from workers."""
    torch = sys.modules.get("torch")
    if torch:
        torch.cuda.empty_cache()  # it does nothing until CUDA is in use


class Collector:
    """Runs episodes on its workers, and aborts those that a cascade flags.

    `config` is anything that [`load_config`](settings.md#load_config) takes, and `cascade` is a `Cascade` or
    its file. Creating a collector checks both; entering its `with` block loads the model. To continue from an
    earlier collector with the same seed, pass that one's `next_visit` as `first_visit`.
    """

    def __init__(self, config: ConfigSource, cascade: CascadeSource = None, *, first_visit: int = 0) -> None:
        config = load_config(config)
        self.config = config
        if config.runtime == "local":  # engines in one process would only compete for its threads
            slots = config.workers.count * config.workers.slots
            self.config = load_config(
                config, ["workers.count=1", f"workers.slots={slots}", "gate.replicas=1"]
            )
        if not config.env_given:
            log.warning(
                "The config has no `env`, so this job runs TextCraft. If you mean that, set env.type."
            )
        check_factory(self.config)
        self.policy = inspect_policy(self.config)
        self.model_path = self.policy.source
        self.conditions = conditions(self.config, self.policy)
        self.next_visit = first_visit
        self.meter = Meter(self.config, devices=0)
        self.cascade: Cascade | None = None
        self.mode: Mode = "off"
        self.asleep = False
        self._cleanup = ExitStack()
        self._pool: WorkerPool | None = None
        self.plan = Plan(self.model_path, ())
        self._gate_started = False
        self._dispatcher: Dispatcher | None = None
        self._updater: WeightUpdater | None = None
        self._update_seconds: float | None = None
        self.set_gate(cascade)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pool(self) -> WorkerPool:
        if self._pool is None:
            raise RuntimeError("the collector is not running; use it in a `with` block")
        return self._pool

    @property
    def workers(self) -> list[Any]:
        """For each worker, its Ray `node`, its `engine`, `device` and `gpus`, and their `capabilities`."""
        return list(self.pool.info)

    @property
    def policy_version(self) -> int:
        """How many times the weights have been updated."""
        return self.plan.weights.version

    @property
    def guarantee_expired(self) -> bool:
        """Whether the weights have been updated since the cascade was calibrated."""
        return self.cascade is not None and self.policy_version > 0

    def start(self) -> None:
        """Start the workers and load the model, unless that has been done. A `with` block calls it."""
        if self._pool:
            return
        try:
            pool = WorkerPool(self.config, self._cleanup)
            if self.config.model.warm_start:
                from .agent.warm_start import warm_started

                self.model_path = str(warm_started(self.config, self.policy.identity))
            path = Path(self.model_path)
            tapped = () if self.mode == "off" else sorted({*self.policy.layers, *self._layers()})
            model = pool.deliver(path) if path.is_dir() else self.model_path
            self.plan = Plan(model, tuple(tapped), rules=self.config.env.rules())
            release_gpu_cache()
            pool.start(self.plan)
            self._log_caches(pool)
            self._pool = pool
            self.reset_metrics()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancel running episodes, end the workers, and shut Ray down if this collector started it."""
        with self._cleanup:
            self._cancel_episodes()
            self._pool = None
            self._updater = None
            self._gate_started = False
            self.asleep = False

    def set_gate(self, cascade: CascadeSource, mode: Mode | None = None) -> None:
        """Cancel running episodes, and use another cascade, or none. `mode` overrides `gate.mode`."""
        if cascade is not None and not isinstance(cascade, Cascade):
            cascade = Cascade.load(cascade)
        default_mode = "abort" if cascade else "shadow"
        mode = mode or self.config.gate.mode or default_mode
        if mode not in get_args(Mode):
            raise ValueError(f"the mode must be off, shadow or abort, not {mode!r}")
        if cascade:
            cascade = cascade_without_secrets(cascade)
            judge = scorer_of(cascade).judge
            if judge:
                from .agent.judge import check_trained

                check_trained(judge)
            check_conditions(cascade, self.conditions, self.config.gate.allow_changes)
        elif mode == "abort":
            raise ValueError("gate.mode=abort needs a cascade; make one with `doomcut calibrate`")
        self._cancel_episodes()
        self.cascade = cascade
        self.mode = mode
        self._gate_started = False

    def groups(self, tasks: Iterable[str], size: int = 8) -> Generator[Group, None, None]:
        """Yield a `Group` of `size` episodes for each task name.

        Groups come in the order of the tasks, so stopping early does not favour short episodes. Later tasks
        start as slots come free, and leaving the loop cancels them. An aborted episode has no reward. Scoring
        it as 0 or dropping it biases a policy gradient, so train with [`TrainingCollector`](training.md),
        which corrects for aborts.
        """
        if size < 1 or isinstance(tasks, str):
            raise ValueError("groups() takes a list of task names, and a size of at least 1")
        if isinstance(tasks, Sized):
            self._check_tasks(list(tasks))

        def specs() -> Iterator[EpisodeSpec]:
            for task in tasks:
                self._check_tasks([task])
                yield from self._group(task, self._new_visit(), size, "collect")

        def gathered() -> Generator[Group, None, None]:
            with closing(self.play(specs(), in_order=True)) as episodes:
                while members := tuple(itertools.islice(episodes, size)):
                    yield Group(id=members[0].spec.visit, task=members[0].spec.task, episodes=members)

        # This method is no generator itself, so that a mistake in the tasks is reported at the call.
        return gathered()

    def play(self, specs: Iterable[EpisodeSpec], in_order: bool = False) -> Generator[Episode, None, None]:
        """Run exactly these episodes. Unless `in_order`, they come as they finish, short ones first."""
        pool = self.pool
        if self.asleep:
            raise RuntimeError("the collector is asleep; call wake() first")
        self._cancel_episodes()
        if not self._gate_started:
            self._start_gate()

        def checked() -> Iterator[EpisodeSpec]:
            for spec in specs:
                self._check_promise(spec.task)
                yield spec

        dispatcher = Dispatcher(pool.workers, self.config.workers, self.plan, checked(), self.meter)
        self._dispatcher = dispatcher
        try:
            yield from dispatcher.episodes(in_order)
        finally:
            dispatcher.stop()

    def update_weights(self, weights: "WeightSource") -> int:
        """Send new weights or a LoRA adapter to the workers, and return the new `policy_version`.

        Inside a loop over groups, running episodes finish first, so each episode has one version. A group may
        hold episodes of two versions. See [Updating weights](#updating-weights).
        """
        from .runtime.weight_updater import WeightUpdater

        self._require("load_weights")
        dispatcher = self._dispatcher
        if not self._updater:
            self._updater = WeightUpdater(self.config, self.pool, self.model_path, self._prepare)
            self._cleanup.callback(self._updater.close)
        with dispatcher.paused() if dispatcher else nullcontext():
            started = time.monotonic()
            self.plan = self._updater.update(weights, self.plan, self.asleep)
            if dispatcher:
                dispatcher.plan = self.plan
        self._update_seconds = time.monotonic() - started
        log.info("Weights updated to version %d in %.1f s", self.policy_version, self._update_seconds)
        if self.guarantee_expired and self.policy_version == 1:
            log.warning(
                "The cascade was calibrated for the old weights, so its recall guarantee has expired. "
                "recall/estimated shows the share of successes that it now keeps."
            )
        return self.policy_version

    def sleep(self) -> None:
        """Cancel running episodes, move the weights to the host and free the KV cache, until `wake`."""
        self._require("sleep", "wake")
        self._cancel_episodes()
        if not self.asleep:
            self.pool.call("going to sleep", "sleep")
            self.asleep = True

    def wake(self) -> None:
        """Empty this process's CUDA cache, take the GPUs again, and load any weights sent meanwhile."""
        if self.asleep:
            release_gpu_cache()
            self.pool.call("waking", "wake")
            self.asleep = False
            self._prepare(self.plan)

    def metrics(self) -> Metrics:
        """Return the [metrics](metrics.md) since the start or `reset_metrics`, ready for `wandb.log`."""
        return {
            **self.meter.snapshot(),
            "gate/guarantee_expired": int(self.guarantee_expired),
            "weights/version": self.policy_version,
            "weights/update_seconds": self._update_seconds,
        }

    def reset_metrics(self) -> None:
        """Start the totals again from 0."""
        self.meter = Meter(self.config, self._pool.devices if self._pool else 0)

    def _new_visit(self) -> int:
        self.next_visit += 1
        return self.next_visit - 1

    def _group(self, task: str, visit: int, size: int, phase: str) -> list[EpisodeSpec]:
        return [
            EpisodeSpec(task, visit, sample, seed=self.config.seed, phase=phase) for sample in range(size)
        ]

    def _require(self, *methods: str) -> None:
        for method in methods:
            if not all(getattr(info.capabilities, method) for info in self.pool.info):
                raise RuntimeError(f"the engine made by {self.config.engine.factory} has no method {method}")

    def _prepare(self, plan: Plan) -> None:
        """Have the workers load a plan's weights."""
        pool = self.pool
        # An adapter may restart vLLM, which sizes its cache by what is free, so those on one GPU take turns.
        restarts = plan.weights.is_adapter and pool.info[0].engine == "vllm"
        if restarts:
            release_gpu_cache()
        for workers in pool.waves(one_at_a_time=restarts and pool.seats[0].share < 1):
            pool.call_each("loading the weights", "prepare", [(worker, plan) for worker in workers])

    def _log_caches(self, pool: WorkerPool) -> None:
        if pool.info[0].engine == "vllm":
            least = min(pool.call("describing the engine", "describe"), key=lambda each: each["kv_tokens"])
            log.info(
                "vLLM's KV cache holds %d tokens, %d for each slot; a pass prefills %d; graph mode %s",
                least["kv_tokens"],
                least["kv_tokens"] // self.config.workers.slots,
                least["prefill_tokens"],
                least["graph_mode"],
            )

    def _check_tasks(self, tasks: list[str]) -> None:
        self.config.env.check_tasks(tasks)
        for task in tasks:
            self._check_promise(task)

    def _check_promise(self, task: str) -> None:
        """Refuse a task outside a cascade's promise: its pool, or else the kinds of task that it has seen."""
        if not self.cascade or self.mode == "off":
            return
        calibrated = self.cascade.conditions
        if self.cascade.promise == "pool" and "env.tasks" in calibrated and task not in self._task_pool:
            raise ValueError(
                f"the task {task!r} is outside the pool of tasks that the cascade was calibrated on; "
                "calibrate with this task in env.tasks, or with calibration.promise=new_tasks"
            )
        for key, [kind] in self.config.env.kinds([task]).items():
            kinds = calibrated.get(f"env.{key}", [kind])
            if kind not in kinds and f"env.{key}" not in self.config.gate.allow_changes:
                raise ValueError(
                    f"the task {task!r} has env.{key} {kind}, but the cascade is for {kinds}; "
                    "leave the task out, or calibrate on such tasks"
                )

    @cached_property
    def _task_pool(self) -> frozenset[str]:
        return frozenset(self.config.env.task_names())

    def _cancel_episodes(self) -> None:
        if self._dispatcher:
            self._dispatcher.stop()
            self._dispatcher = None

    def _layers(self) -> tuple[int, ...]:
        """Return the layers that the cascade reads, or else those that a labelled collection records."""
        if self.mode == "off":
            return ()
        if self.cascade is None:
            return self.policy.layers
        layer = scorer_of(self.cascade).layer
        return () if layer is None else (layer,)

    def _start_gate(self) -> None:
        """Start the scorers, and tell the workers how to gate their episodes."""
        pool = self.pool
        every_tokens = None if self.mode == "off" else self.config.gate.every_tokens
        if every_tokens and not all(info.capabilities.pauses for info in pool.info):
            raise ValueError(
                "gate.every_tokens needs an engine that pauses inside a reply, and the one made by "
                f"{self.config.engine.factory} does not set `pauses = True`"
            )
        tapped = pool.info[0].capabilities.tapped_layers
        if self.config.engine.activations == "tap" and tapped is not None:
            untapped = set(self._layers()) - set(tapped)
            if untapped:
                raise ValueError(
                    f"the engine was started without a tap on layer {min(untapped)}, so it cannot give that "
                    "hidden state; start the collector with this cascade, or with that layer in "
                    "probes.layers, and not with gate.mode=off"
                )
        self.plan = replace(self.plan, gate=replace(self._gate_plan(), every_tokens=every_tokens))
        pool.call("starting the gate", "prepare", self.plan)
        self._gate_started = True

    def _gate_plan(self) -> GatePlan:
        layers = self._layers()
        if self.cascade is None or self.mode == "off":
            self.pool.start_scorers(0)
            return GatePlan(layers=layers, setup=SessionSetup(keep_layers=layers))
        gate = Gate.load(self.cascade, mode=self.mode, audit_probability=self.config.gate.audit_probability)
        # A frozen gate has one batch for ever, with no abort budget to divide and one setup for all tasks.
        batch = gate.open_batch(0)
        return GatePlan(
            scorers=self.pool.start_scorers(self.config.gate.replicas, batch.part(0, 1)),
            layers=layers,
            judge=scorer_of(self.cascade).judge,
            setup=batch.setup(task="", visit=0),
            errors_by_status=self.cascade.errors_by_status,
        )
