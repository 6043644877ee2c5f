"""## Keeping the slots busy

A *slot* runs one episode at a time. If a batch has no more episodes than there are slots, it lasts as long as
its longest episode, so on a GPU aborts save tokens but little time. There are three ways to turn them into
seconds:

- **Use a batch of several times the slots.** Waiting episodes take each slot that comes free. An audit that
  started last would hold up the step, so the episodes whose random draw will let them run long start first.
  That order could bias the gradient, so it is used only without staleness, and once the gate is allowed
  enough aborts for the whole batch.
- **Pass spare tasks,** as in `collect(tasks, 8, refill=spare)`. The step then returns more episodes in little
  more time. Draw the spares as you draw the tasks.
- **Set `training.max_staleness`,** and `submit` that many further batches before each `take`. They start on
  the slots that come free, and run on while the trainer works. Their episodes are off-policy, so take the
  ratio against `batch.logprobs`.

With `training.sleep`, the workers free their GPUs between batches, for a trainer that shares them through
`workers.devices`.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..collector import CascadeSource, Collector
from ..config.files import ConfigSource
from ..gating.gate import inline
from ..metrics.meter import Metrics
from ..runtime.dispatcher import LEAD, Dispatcher
from ..runtime.plan import GatePlan
from ..runtime.worker_pool import WorkerPool
from ..types import VALIDATION, Episode, EpisodeSpec, Group, Mode, StopReason, reaches
from .batch import Batch
from .gap import GapWatch
from .online_gate import OnlineGate, Ticket, on_ray
from .sampling import unreplayed

if TYPE_CHECKING:
    from ..weights.sources import WeightSource

log = logging.getLogger(__name__)

BATCH_SLOTS = 4


@dataclass
class _Order:
    ticket: Ticket | None
    count: int
    """It grows while slots are refilled."""
    episodes: list[Episode] | None = None
    seconds: float = 0.0


class TrainingCollector(Collector):
    """A `Collector` with an online gate, which needs no calibration run. Use it as a context manager.

    In each step, call `collect`, train, and call `update_weights`. To keep batches running ahead, use
    `submit` and `take` in place of `collect`. The inherited `groups` and `play` also go through the gate, in
    batches of four times the slots.

    The gate is refitted on the last `training.window` episodes. On Ray, no batch waits for a refit, so two
    runs of one seed may differ. Episodes record all of `probes.layers` until they fill the window, and each
    refit chooses a layer for its probe (a ridge regression on that hidden state). Only that layer is recorded
    for the next four windows, and then the choice is made again.
    """

    audits_first = True
    """Whether episodes whose random draw will let them run long take their slots before the others."""

    def __init__(self, config: ConfigSource) -> None:
        self._orders: deque[_Order] = deque()
        self._unrewarded: _Order | None = None
        self._stream: Iterator[Episode] = iter(())
        self._seconds = 0.0
        self._staleness = 0
        self._gaps = GapWatch()
        self._gap: Metrics = self._gaps.close()
        super().__init__(config)
        self.gate = OnlineGate(
            self.config, self._layers(), on_ray if self.config.runtime == "ray" else inline
        )
        if self.config.training.estimator != "unbiased":
            log.warning("training.estimator=%s biases the gradient", self.config.training.estimator)

    def set_gate(self, cascade: CascadeSource, mode: Mode | None = None) -> None:
        if cascade is not None or mode is not None:
            raise ValueError("a TrainingCollector fits its own gate; for a cascade, use a Collector")
        self.mode = self.config.gate.mode or "abort"

    def collect(self, tasks: Sequence[str], size: int = 8, refill: Sequence[str] = ()) -> list[Group]:
        """Run `size` episodes of each task, and return one group for each task, in order.

        For every `size` aborts, a group of the next task in `refill` starts on the freed slots, and is
        returned after the others. Divide the loss by the same constant, however many groups come back.
        """
        self._check_idle()
        self._order(
            self._specs(tasks, size, "train"), self._specs(refill, size, "train") if len(refill) else []
        )
        return self.take()

    def play(self, specs: Iterable[EpisodeSpec], in_order: bool = False) -> Generator[Episode, None, None]:
        """Under the online gate, as is `groups`: in order, in batches of a few times the slots."""
        size, batch = BATCH_SLOTS * self.config.workers.count * self.config.workers.slots, []
        for spec in itertools.chain(specs, [None]):
            if batch and (spec is None or (len(batch) >= size and spec.visit != batch[-1].visit)):
                self._check_idle()
                self._order(batch)
                yield from (episode for group in self.take() for episode in group.episodes)
                batch = []
            batch += [spec] if spec else []

    def submit(self, tasks: Sequence[str], size: int = 8) -> None:
        """Start a batch, on the slots that earlier ones leave free."""
        if len(self._orders) > self.config.training.max_staleness:
            raise RuntimeError(
                f"{len(self._orders)} batch(es) are waiting to be taken, and training.max_staleness is "
                f"{self.config.training.max_staleness}; call take() first"
            )
        self._order(self._specs(tasks, size, "train"))

    def take(self, rewards_follow: bool = False) -> list[Group]:
        """Wait for the oldest submitted batch, and return its groups.

        A trainer that adds to the environment's rewards passes `rewards_follow`, then calls `set_rewards`.
        """
        if not self._orders:
            raise RuntimeError("no batch has been submitted; call submit() first")
        if self._unrewarded:
            raise RuntimeError("the last batch still waits for its rewards; call set_rewards() first")
        groups, order = self._gather(self._orders[0]), self._orders.popleft()
        assert order.episodes
        self._staleness = self.policy_version - min(episode.policy_version for episode in order.episodes)
        self._gap = dict.fromkeys(self._gap)
        before, self._seconds = self._seconds, self.meter.elapsed
        order.seconds = self._seconds - before
        if rewards_follow:
            self._unrewarded = order
        else:
            self._close(order)
        self._rest()
        return groups

    def set_rewards(self, rewards: Sequence[float]) -> None:
        """Give the trainer's own reward for each episode of the batch last taken. The gate learns from these.

        A success is then a reward of at least `env.success_reward`. An abort or an error keeps no reward.
        """
        order, least = self._unrewarded, self.config.env.success_reward
        if not (order and order.episodes):
            raise RuntimeError("no batch waits for rewards; call take(rewards_follow=True) first")
        if len(rewards) != len(order.episodes):
            raise ValueError(f"the batch has {len(order.episodes)} episodes, but got {len(rewards)} rewards")
        pairs = list(zip(order.episodes, map(float, rewards), strict=True))
        if bad := [r for episode, r in pairs if episode.reward is not None and not math.isfinite(r)]:
            raise ValueError(f"the reward of a finished episode must be a finite number, not {bad[0]}")
        order.episodes = [
            e if e.reward is None else replace(e, reward=r, success=reaches(r, least)) for e, r in pairs
        ]
        self._unrewarded = None
        self._close(order)

    def compare_logprobs(self, batch: Batch, logprobs: Any) -> Metrics:
        """How far the sampler's log-probabilities are from the trainer's. A large gap brings a warning.

        `logprobs` is an array or a tensor laid out as `batch.logprobs`, at the sampling temperature, and from
        before the trainer's update. Until the next batch, `metrics` holds the result too.
        """
        self._gaps.add(batch.logprobs, logprobs, batch.loss_mask)
        self._gap = self._gaps.close(warns=not unreplayed(self.config.sampling))
        return dict(self._gap)

    def update_weights(self, weights: "WeightSource") -> int:
        """Send new weights to the workers, as `Collector.update_weights` does, and return the new version.

        It waits for the episodes in progress, so each has one `policy_version`. Under `training.sleep`, it
        wakes the workers if the weights travel between GPUs.
        """
        if self.config.training.sleep and self.config.engine.weight_transfer:
            self.wake()
        return super().update_weights(weights)

    def validate(self, tasks: Sequence[str], size: int = 1) -> list[Group]:
        """Run episodes that are never gated, fitted on or counted in the metrics."""
        order = self._order(self._specs(tasks, size, VALIDATION))
        self._orders.pop()
        for earlier in self._orders:
            self._gather(earlier)
        before = self.meter.elapsed
        groups = self._gather(order)
        self._seconds += self.meter.elapsed - before
        self._rest()
        return groups

    def metrics(self) -> Metrics:
        """[The metrics](metrics.md) of the last batch taken, and under `total/` those of the whole run."""
        weights = {
            "version": self.policy_version,
            "update_seconds": self._update_seconds,
            "staleness": self._staleness,
        }
        return self.gate.metrics() | self._gap | {f"weights/{key}": value for key, value in weights.items()}

    def reset_metrics(self) -> None:
        super().reset_metrics()
        self._seconds = 0.0

    def save(self, folder: str | PathLike[str]) -> None:
        """Save the gate, to go with a checkpoint of the trainer. Batches not yet taken are left out."""
        self.gate.state.next_visit = self.next_visit
        self.gate.save(folder)

    def load(self, folder: str | PathLike[str]) -> None:
        """Restore the gate from a folder that `save` wrote. Batches not yet taken are cancelled."""
        self._drop_unrewarded()
        self._stop_playing()
        self.gate.load(folder)
        self.next_visit = max(self.next_visit, self.gate.state.next_visit)

    def close(self) -> None:
        self._drop_unrewarded()
        self.gate.abandon_fit()
        super().close()

    def _close(self, order: _Order) -> None:
        if order.ticket:
            gated = [episode for episode in order.episodes or () if episode.spec.phase != VALIDATION]
            self.gate.close(order.ticket, gated, order.seconds, self._running().devices)

    def _drop_unrewarded(self) -> None:
        order, self._unrewarded = self._unrewarded, None
        if order and order.ticket:
            self.gate.cancel(order.ticket)

    def _check_idle(self) -> None:
        if self._orders:
            raise RuntimeError("a submitted batch has not been taken; call take() first")

    def _specs(self, tasks: Sequence[str], size: int, phase: str) -> list[EpisodeSpec]:
        if size < 1 or isinstance(tasks, str) or not len(tasks):
            raise ValueError("a batch takes a list of task names, and a size of at least 1")
        self.config.env.check_tasks(list(tasks))
        return [
            EpisodeSpec(task, visit, sample, self.config.seed, phase)
            for visit, task in enumerate(tasks, self.next_visit)
            for sample in range(size)
        ]

    def _order(self, specs: list[EpisodeSpec], spares: Sequence[EpisodeSpec] = ()) -> _Order:
        """The `spares` are numbered on from the `specs`."""
        dispatcher, gated = self._feed(), sum(spec.phase != VALIDATION for spec in specs)
        self.next_visit = max(self.next_visit, *(spec.visit + 1 for spec in specs))
        spares = [replace(spec, visit=spec.visit - spares[0].visit + self.next_visit) for spec in spares]
        self.next_visit = spares[-1].visit + 1 if spares else self.next_visit
        order, first = _Order(self.gate.open(gated + len(spares)) if gated else None, len(specs)), None
        if ticket := order.ticket:
            out = [each.ticket for each in self._orders if each.ticket]
            self.gate.publish(ticket, self._running().gates, out, {spec.task for spec in (*specs, *spares)})
            rule, terms = ticket.rule and ticket.rule.number, cache(ticket.terms_for)
            specs, spares = (
                [replace(spec, rule=rule, terms=terms(spec.task, spec.visit)) for spec in part]
                for part in (specs, spares)
            )
            # An audit that starts last would hold up the step. An order that follows the coins is unbiased
            # only if neither the budget nor the weights can change midway.
            slots = self.config.workers.count * self.config.workers.slots
            steady = ticket.unlimited and not self.config.training.max_staleness
            if self.audits_first and steady and slots < len(specs) <= LEAD * slots:
                first = partial(_is_rarely_aborted, ticket.batch.audit_probability)
        dispatcher.on_finish = _refiller(dispatcher, order, spares) if spares else None
        dispatcher.add(specs, first)
        self._orders.append(order)
        return order

    def _gather(self, order: _Order) -> list[Group]:
        if order.episodes is None:
            try:
                order.episodes = []
                while len(order.episodes) < order.count and (episode := next(self._stream, None)):
                    order.episodes.append(episode)
                if any(episode.stop_reason == StopReason.CANCELLED for episode in order.episodes):
                    deque(self._stream, maxlen=0)  # ends by raising the cause
            except BaseException:
                self._stop_playing()
                raise
        groups = itertools.groupby(order.episodes, lambda episode: (episode.spec.visit, episode.spec.task))
        return [Group(*key, tuple(members)) for key, members in groups]

    def _feed(self) -> Dispatcher:
        pool = self._running()
        self.wake()
        if not self._gate_started:
            self._start_gate(pool)
        if not (self._dispatcher and self._dispatcher.takes_more):
            self._stop_playing()
            self._dispatcher = Dispatcher(pool.workers, self.config.workers, self._plan, None, self.meter)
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

    def _start_gate(self, pool: WorkerPool) -> None:
        actors = pool.start_gates(0 if self.mode == "off" else self.config.gate.replicas, None)
        self._follow(pool, GatePlan(actors, layers=self._layers()))


def _is_rarely_aborted(least_chance: float, spec: EpisodeSpec) -> bool:
    return spec.stream("audit").random() < 2 * least_chance


def _refiller(
    dispatcher: Dispatcher, order: _Order, spares: Sequence[EpisodeSpec]
) -> Callable[[Episode], None]:
    """A spare's own abort starts no other, so refills lengthen a step by no more than the wait for a flag."""
    groups = deque(list(group) for _, group in itertools.groupby(spares, lambda spec: spec.visit))
    size, aborts = len(groups[0]), itertools.count(1)

    def refill(episode: Episode) -> None:
        planned = episode.spec.visit < spares[0].visit
        if planned and episode.stop_reason == StopReason.ABORTED and not next(aborts) % size and groups:
            order.count += size
            dispatcher.add(groups.popleft())

    return refill
