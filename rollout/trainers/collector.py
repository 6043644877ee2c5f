"""A collector for a training loop: batches of groups under an online gate, with no calibration beforehand."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike

from ..collector import CascadeSource, Collector
from ..config.files import ConfigSource
from ..metrics.meter import Metrics
from ..runtime.dispatcher import Dispatcher
from ..runtime.plan import GatePlan
from ..runtime.worker_pool import Fleet
from ..types import VALIDATION, Episode, EpisodeSpec, Group, Mode, StopReason
from .online_gate import OnlineGate, Ticket
from .online_scorer import OnlineScorer, publish

log = logging.getLogger(__name__)


@dataclass
class _Order:
    ticket: Ticket | None
    count: int
    size: int
    episodes: list[Episode] | None = None


class TrainingCollector(Collector):
    """Call `collect`, train, and call `update_weights`. Or keep batches ahead with `submit` and `take`."""

    def __init__(self, config: ConfigSource) -> None:
        self._orders: deque[_Order] = deque()
        self._stream: Iterator[Episode] = iter(())
        self._seconds = 0.0
        self._staleness = 0
        super().__init__(config)
        self.gate = OnlineGate(self.config, self._layers())
        if self.config.training.estimator != "unbiased":
            log.warning("training.estimator=%s biases the gradient", self.config.training.estimator)

    def set_gate(self, cascade: CascadeSource, mode: Mode | None = None) -> None:
        if cascade is not None or mode is not None:
            raise ValueError("a TrainingCollector fits its own gate; for a cascade, use a Collector")
        self.mode = self.config.gate.mode or "abort"

    def collect(self, tasks: Sequence[str], size: int = 8) -> list[Group]:
        """`size` episodes of each task, in order."""
        if self._orders:
            raise RuntimeError("a batch is still out; call take() for it first")
        self.submit(tasks, size)
        return self.take()

    def submit(self, tasks: Sequence[str], size: int = 8) -> None:
        """Start a batch, on the slots that earlier ones leave free."""
        if len(self._orders) > self.config.training.max_staleness:
            raise RuntimeError(
                f"{len(self._orders)} batch(es) are out, and training.max_staleness is "
                f"{self.config.training.max_staleness}; call take() first"
            )
        self._order(tasks, size, "train")

    def take(self) -> list[Group]:
        """Wait for the oldest batch that is out."""
        if not self._orders:
            raise RuntimeError("no batch is out; call submit() first")
        groups, order = self._gather(self._orders[0]), self._orders.popleft()
        assert order.ticket and order.episodes
        self._staleness = self.policy_version - min(episode.policy_version for episode in order.episodes)
        before, self._seconds = self._seconds, self.meter.elapsed
        self.gate.close(order.ticket, order.episodes, self._seconds - before, self._running().devices)
        self._rest()
        return groups

    def validate(self, tasks: Sequence[str], size: int = 1) -> list[Group]:
        """Episodes that are never gated, and that enter no fit, budget or metric."""
        order = self._order(tasks, size, VALIDATION)
        self._orders.pop()
        for earlier in self._orders:
            self._gather(earlier)
        before = self.meter.elapsed
        groups = self._gather(order)
        self._seconds += self.meter.elapsed - before
        self._rest()
        return groups

    def metrics(self) -> Metrics:
        """Of the last batch taken, and under `total/` of the whole run."""
        weights = {
            "version": self.policy_version,
            "update_seconds": self._update_seconds,
            "staleness": self._staleness,
        }
        return self.gate.metrics() | {f"weights/{key}": value for key, value in weights.items()}

    def reset_metrics(self) -> None:
        super().reset_metrics()
        self._seconds = 0.0

    def save(self, folder: str | PathLike[str]) -> None:
        """The gate's state, to go with a checkpoint of the trainer. Batches that are out are not in it."""
        self.gate.state.next_visit = self.next_visit
        self.gate.save(folder)

    def load(self, folder: str | PathLike[str]) -> None:
        self._stop_playing()
        self.gate.load(folder)
        self.next_visit = max(self.next_visit, self.gate.state.next_visit)

    def close(self) -> None:
        self.gate.abandon_fit()
        super().close()

    def _order(self, tasks: Sequence[str], size: int, phase: str) -> _Order:
        if size < 1 or isinstance(tasks, str) or not len(tasks):
            raise ValueError("a batch takes a list of task names, and a size of at least 1")
        self.config.env.check_tasks(list(tasks))
        dispatcher = self._feed()
        ticket = None if phase == VALIDATION else self.gate.open(len(tasks) * size)
        if rule := ticket and ticket.rule:
            in_use = [each.ticket.rule.number for each in self._orders if each.ticket and each.ticket.rule]
            publish(rule, self._running().scorers, in_use, self.config.gate.timeout)
        first, self.next_visit = self.next_visit, self.next_visit + len(tasks)
        dispatcher.add(
            EpisodeSpec(task, visit, sample, self.config.seed, phase, rule.number if rule else None)
            for visit, task in enumerate(tasks, first)
            for sample in range(size)
        )
        self._orders.append(_Order(ticket, len(tasks) * size, size))
        return self._orders[-1]

    def _gather(self, order: _Order) -> list[Group]:
        if order.episodes is None:
            try:
                order.episodes = list(itertools.islice(self._stream, order.count))
                if any(episode.stop_reason == StopReason.CANCELLED for episode in order.episodes):
                    deque(self._stream, maxlen=0)  # ends by raising the cause
            except BaseException:
                self._stop_playing()
                raise
        chunks = (order.episodes[start : start + order.size] for start in range(0, order.count, order.size))
        return [Group(chunk[0].spec.visit, chunk[0].spec.task, tuple(chunk)) for chunk in chunks]

    def _feed(self) -> Dispatcher:
        fleet = self._running()
        self.wake()
        if not self._gate_started:
            self._start_gate(fleet)
        if not (self._dispatcher and self._dispatcher.takes_more):
            self._stop_playing()
            self._dispatcher = Dispatcher(fleet.workers, self.config.workers, self._plan, None, self.meter)
            self._stream = self._dispatcher.episodes(in_order=True)
        return self._dispatcher

    def _rest(self) -> None:
        if self.config.training.sleep:
            self.sleep()

    def _stop_playing(self) -> None:
        super()._stop_playing()
        while self._orders:
            if ticket := self._orders.pop().ticket:
                self.gate.cancel(ticket)

    def _layers(self) -> tuple[int, ...]:
        return () if self.mode == "off" or self.config.probes.scorer == "behaviour" else self.policy.layers

    def _start_gate(self, fleet: Fleet) -> None:
        scorers = fleet.replace_scorers(None if self.mode == "off" else OnlineScorer)
        # The scorer sets the chance at each flag. This says only whether an episode must wait for it.
        chance = self.config.gate.audit_probability if self.mode == "abort" else 1.0
        self._plan = replace(self._plan, gate=GatePlan(scorers, self._layers(), chance, online=True))
        fleet.call("starting the gate", "prepare", self._plan)
        self._gate_started = True
