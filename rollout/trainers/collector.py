"""The collector for a trainer: it runs batches of episodes under an online gate, which learns from them."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..collector import CascadeSource, Collector
from ..config.files import ConfigSource
from ..gating.batches import GateBatch
from ..gating.draws import audit_draw
from ..gating.scale import Scale, step_scale
from ..gating.timing import Timing
from ..gating.types import Metrics, Mode, SessionSetup
from ..runtime.dispatcher import LEAD, Dispatcher
from ..runtime.plan import GatePlan
from ..runtime.shared_gate import ScorerClient
from ..types import VALIDATION, Episode, EpisodeSpec, Group, StopReason
from .batch import Batch
from .config_gate import close_step, gate_from_config, restore_gate, setup_for
from .gap import GapWatch
from .reporting import Announcer
from .sampling import unreplayed
from .task_picker import Offer, Pick, Row, TaskPicker

if TYPE_CHECKING:
    from ..weights.sources import WeightSource

EPISODES_PER_SLOT = 4
"""The size of the batches into which `play` and `groups` divide their episodes."""

_NOT_A_BATCH = "a batch takes a list of task names, and a size of at least 1"


@dataclass
class _Submission:
    """Episodes that were handed to the workers together."""

    count: int
    """How many there are. It grows while slots are refilled."""
    batch: GateBatch | None = None
    """None for validation episodes."""
    episodes: list[Episode] | None = None
    """None until they have been gathered."""
    seconds: float = 0.0
    gate_seconds: float = 0.0


class TrainingCollector(Collector):
    """A `Collector` with an online gate, which needs no calibration run. Use it as a context manager.

    In each step, call `collect`, train, and call `update_weights`. To keep batches running ahead, use
    `submit` and `take` in place of `collect`. The inherited `groups` and `play` also go through the gate, in
    batches of four times the slots, and pass over no task.

    The gate is refitted on the last `training.window` episodes. On Ray, no batch waits for a refit, so two
    runs of one seed may differ. Episodes record all of `probes.layers` until they fill the window, and each
    refit chooses a layer for its probe (a ridge regression on that hidden state), or none if no probe clearly
    improves its forecasts. Only that layer, if any, is recorded for the next four windows. Then the choice is
    made again.
    """

    audits_first = True
    """Whether episodes whose random draw will let them run long take their slots before the others."""

    times_steps = True
    """Whether the time from one batch to the next is a training step, which the verdict is to go by."""

    def __init__(self, config: ConfigSource) -> None:
        self._step_started: float | None = None
        self._announcer = Announcer()
        self._submitted: deque[_Submission] = deque()
        self._unrewarded: _Submission | None = None
        """The batch that was taken with `rewards_follow`, and is still open."""
        self._stream: Iterator[Episode] = iter(())
        self._seconds_charged = 0.0
        """The part of the meter's time that has gone to earlier batches, or to validation."""
        self._staleness = 0
        self._step_metrics: Metrics = {}
        self._picker = TaskPicker[None]()
        self._gap_watch = GapWatch()
        self._gap_metrics = self._gap_watch.close()
        super().__init__(config)
        self.gate = gate_from_config(self.config)

    def set_gate(self, cascade: CascadeSource, mode: Mode | None = None) -> None:
        if cascade is not None or mode is not None:
            raise ValueError("a TrainingCollector fits its own gate; for a cascade, use a Collector")
        self.mode = self.config.gate.mode or "abort"

    def collect(self, tasks: Sequence[str], size: int = 8, refill: Sequence[str] = ()) -> list[Group]:
        """Run `size` episodes of each task, and return as many groups, in order.

        Where the gate [passes over](advantages.md#choosing-tasks) a task, the group in its place is of one of
        the last 128 tasks that you gave. So read each group's task from `Group.task`.

        For every `size` aborts, a group of the next task in `refill` starts on the freed slots, and is
        returned after the others. None of those is passed over. Divide the loss by the same constant, however
        many groups come back.
        """
        self._check_idle()
        specs = self._specs(self._picks(_offers_of(tasks), size, self._picker), size)
        # A spare may never start, so to pass over one would save nothing.
        spares = self._unasked_specs(refill, size) if len(refill) else []
        self._submitted.append(self._start(specs, spares))
        return self.take()

    def play(self, specs: Iterable[EpisodeSpec], in_order: bool = False) -> Generator[Episode, None, None]:
        """Run these episodes under the online gate, in order, in batches of a few times the slots."""
        for batch in _in_whole_groups(specs, EPISODES_PER_SLOT * self._slots):
            self._check_idle()
            self._submitted.append(self._start(batch))
            for group in self.take():
                yield from group.episodes

    def submit(self, tasks: Sequence[str], size: int = 8) -> None:
        """Start a batch, on the slots that earlier ones leave free. Tasks are chosen as in `collect`."""
        self.submit_offers(_offers_of(tasks), size, self._picker)

    def submit_offers(self, offers: Sequence[Offer[Row]], size: int, picker: TaskPicker[Row]) -> list[Row]:
        """Do what `submit` does, for tasks that come with rows of data. Return the rows that will run."""
        if len(self._submitted) > self.config.training.max_staleness:
            raise RuntimeError(
                f"{len(self._submitted)} batch(es) are waiting to be taken, and training.max_staleness is "
                f"{self.config.training.max_staleness}; call take() first"
            )
        picks = self._picks(offers, size, picker)
        self._submitted.append(self._start(self._specs(picks, size)))
        return [pick.offer.row for pick in picks]

    def take(self, rewards_follow: bool = False) -> list[Group]:
        """Wait for the oldest submitted batch, and return its groups.

        A trainer that adds to the environment's rewards passes `rewards_follow`, then calls `set_rewards`.
        """
        if not self._submitted:
            raise RuntimeError("no batch has been submitted; call submit() first")
        if self._unrewarded:
            raise RuntimeError("the last batch still waits for its rewards; call set_rewards() first")
        episodes = self._gather(self._submitted[0])
        submission = self._submitted.popleft()
        self._staleness = self.policy_version - min(episode.policy_version for episode in episodes)
        self._gap_metrics = dict.fromkeys(self._gap_metrics)
        submission.seconds = self.meter.elapsed - self._seconds_charged
        self._seconds_charged += submission.seconds
        scale = self.gate.scale()  # before the gate has counted this batch
        if scale is None and any(episode.outcome.aborted for episode in episodes):
            # A gate from version 0.2.0 aborts at once, and has no earlier figures.
            outcomes = [[episode.outcome for episode in group.episodes] for group in _grouped(episodes)]
            scale = step_scale(None, outcomes)
        if rewards_follow:
            self._unrewarded = submission
        else:
            self._close_batch(submission, episodes)
        if self.config.training.sleep:
            self.sleep()
        return _grouped(episodes, scale)

    def set_rewards(self, rewards: Sequence[float], successes: Sequence[bool | None] | None = None) -> None:
        """Give the trainer's own reward for each episode of the batch last taken. The gate learns from these.

        If the rewards are shaped, say in `successes` which episodes solved their task. Without it, a success
        is a reward of at least `env.success_reward`, or where your environment leaves that unset,
        [partial credit counts](gate.md#partial-credit). An abort or an error keeps no reward.
        """
        submission = self._unrewarded
        if submission is None or submission.episodes is None:
            raise RuntimeError("no batch waits for rewards; call take(rewards_follow=True) first")
        episodes = submission.episodes
        if len(rewards) != len(episodes):
            raise ValueError(f"the batch has {len(episodes)} episodes, but got {len(rewards)} rewards")
        if successes is None:
            successes = [None] * len(episodes)
        if len(successes) != len(episodes):
            raise ValueError(f"the batch has {len(episodes)} episodes, but got {len(successes)} successes")
        rewarded = []
        for episode, reward, success in zip(episodes, map(float, rewards), successes, strict=True):
            if episode.reward is not None and not math.isfinite(reward):
                raise ValueError(f"the reward of a finished episode must be a finite number, not {reward}")
            rewarded.append(episode.with_reward(reward, self.config.env.success_reward, success))
        self._unrewarded = None
        self._close_batch(submission, rewarded)

    def compare_logprobs(self, batch: Batch, logprobs: Any) -> Metrics:
        """Measure how far the sampler's log-probabilities are from the trainer's, and warn of a large gap.

        `logprobs` is an array or a tensor laid out as `batch.logprobs`, at the sampling temperature, and from
        before the trainer's update. Until the next batch, `metrics` holds the result too.
        """
        self._gap_watch.add(batch.logprobs, logprobs, batch.loss_mask)
        self._gap_metrics = self._gap_watch.close(warns=not unreplayed(self.config.sampling))
        return dict(self._gap_metrics)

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
        submission = self._start(self._unasked_specs(tasks, size, VALIDATION))
        # Episodes arrive in the order of submission, so those of earlier batches come first.
        for earlier in self._submitted:
            self._gather(earlier)
        started = self.meter.elapsed
        episodes = self._gather(submission)
        validation_seconds = self.meter.elapsed - started
        self._seconds_charged += validation_seconds
        if self._step_started is not None:
            self._step_started += validation_seconds
        if self.config.training.sleep:
            self.sleep()
        return _grouped(episodes)

    def metrics(self) -> Metrics:
        """Return [the metrics](metrics.md) of the last batch taken, with the whole run's under `total/`.

        The dozen under `verdict/` say [whether the gate is paying](advantages.md#the-verdict).
        """
        return {
            **self._step_metrics,
            **self._gap_metrics,
            "weights/version": self.policy_version,
            "weights/update_seconds": self._update_seconds,
            "weights/staleness": self._staleness,
        }

    def reset_metrics(self) -> None:
        super().reset_metrics()
        self._seconds_charged = 0.0

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Save the gate as `Gate.save` does, to go with a checkpoint. Batches not yet taken are left out."""
        # The gate's counter of visits is what a checkpoint holds, so it catches up with ours.
        self.gate.take_visits(max(0, self.next_visit - self.gate.next_visit))
        self.gate.save(folder, overwrite=overwrite)

    def load(self, folder: str | PathLike[str]) -> None:
        """Restore the gate from a folder that `save` wrote. Batches not yet taken are cancelled."""
        self._cancel_unrewarded()
        self._cancel_episodes()
        restore_gate(self.gate, folder, self._layers())
        self.next_visit = max(self.next_visit, self.gate.next_visit)

    def close(self) -> None:
        self._cancel_unrewarded()
        self._announcer.say()
        self._step_started = None
        super().close()

    @property
    def _slots(self) -> int:
        return self.config.workers.count * self.config.workers.slots

    def _check_idle(self) -> None:
        if self._submitted:
            raise RuntimeError("a submitted batch has not been taken; call take() first")

    def _check_offers(self, offers: Sequence[Offer[Any]], size: int) -> None:
        if size < 1 or not offers:
            raise ValueError(_NOT_A_BATCH)
        self.config.env.check_tasks([offer.task for offer in offers])

    def _picks(self, offers: Sequence[Offer[Row]], size: int, picker: TaskPicker[Row]) -> list[Pick[Row]]:
        self._check_offers(offers, size)
        return picker.fill(offers, self.gate, self._new_visit)

    def _unasked_specs(self, tasks: Sequence[str], size: int, phase: str = "train") -> list[EpisodeSpec]:
        offers = _offers_of(tasks)
        self._check_offers(offers, size)
        return self._specs([Pick(offer, self._new_visit()) for offer in offers], size, phase)

    def _specs(self, picks: Sequence[Pick[Any]], size: int, phase: str = "train") -> list[EpisodeSpec]:
        return [spec for pick in picks for spec in self._group(pick.offer.task, pick.visit, size, phase)]

    def _start(self, specs: list[EpisodeSpec], spares: Sequence[EpisodeSpec] = ()) -> _Submission:
        """Open a batch of the gate, and hand its episodes to the workers. `spares` refill freed slots."""
        dispatcher = self._open_dispatcher()
        self.next_visit = max(self.next_visit, max(spec.visit for spec in specs) + 1)
        submission = _Submission(count=len(specs))
        first = None
        gated = [spec for spec in (*specs, *spares) if spec.phase != VALIDATION]
        if gated:
            started = time.perf_counter()
            if self._step_started is None:
                self._step_started = started
            batch = self.gate.open_batch(len(gated), concurrent=1 + self.config.training.max_staleness)
            submission.gate_seconds = time.perf_counter() - started
            submission.batch = batch
            self._send_to_scorers(batch, tasks={spec.task for spec in gated})
            specs = self._in_batch(batch, specs)
            spares = self._in_batch(batch, spares)
            first = self._likely_audits(batch, len(specs))
        dispatcher.on_finish = _refiller(dispatcher, submission, spares) if spares else None
        dispatcher.add(specs, first)
        return submission

    def _send_to_scorers(self, batch: GateBatch, tasks: set[str]) -> None:
        """The scorers share the batch's aborts. One that does not answer costs its share, and no more."""
        if not batch.scored:
            return
        still_open = [each.batch.number for each in self._submitted if each.batch]
        scorers = self.pool.scorers
        for index, scorer in enumerate(scorers):
            part = batch.part(index, len(scorers), tasks=tasks)
            ScorerClient(scorer, self.config.gate.timeout).hold(part, still_open=still_open)

    def _in_batch(self, batch: GateBatch, specs: Sequence[EpisodeSpec]) -> list[EpisodeSpec]:
        setups: dict[tuple[str, int], SessionSetup] = {}
        number = batch.number if batch.scored else None
        placed = []
        for spec in specs:
            group = (spec.task, spec.visit)
            if group not in setups:
                setups[group] = setup_for(batch, spec.task, spec.visit, self._layers())
            placed.append(replace(spec, rule=number, setup=setups[group]))
        return placed

    def _likely_audits(self, batch: GateBatch, episodes: int) -> Callable[[EpisodeSpec], bool] | None:
        """Return a test for the episodes to start first, since an audit that starts last holds up the step.

        An order that follows the audit draws is unbiased only if neither the abort budget nor the weights can
        change midway. It also needs the whole batch to fit in the dispatcher's lead, or it would never end.
        """
        unbiased = batch.unlimited and not self.config.training.max_staleness
        if not (self.audits_first and unbiased and self._slots < episodes <= LEAD * self._slots):
            return None
        limit = 2 * batch.audit_probability
        return lambda spec: audit_draw(spec.seed, spec.task, spec.visit, spec.sample) < limit

    def _gather(self, submission: _Submission) -> list[Episode]:
        """Wait for the episodes of the oldest submission that lacks them."""
        if submission.episodes is not None:
            return submission.episodes
        episodes: list[Episode] = []
        try:
            for episode in self._stream:
                episodes.append(episode)
                if len(episodes) == submission.count:
                    break
            if any(episode.stop_reason == StopReason.CANCELLED for episode in episodes):
                list(self._stream)  # the dispatcher has failed, and raises the cause at the stream's end
        except BaseException:
            self._cancel_episodes()
            raise
        submission.episodes = episodes
        return episodes

    def _close_batch(self, submission: _Submission, episodes: list[Episode]) -> None:
        if submission.batch is None:
            return
        gated = [episode for episode in episodes if episode.spec.phase != VALIDATION]
        self._step_metrics = close_step(
            self.gate,
            submission.batch,
            gated,
            self.config,
            seconds=submission.seconds,
            devices=self.pool.devices,
            gate_seconds=submission.gate_seconds,
        )
        # While an episode waits for the gate or an observer, it holds up only its own slot.
        waits = sum(sum(episode.gate_seconds) + episode.observer_seconds for episode in gated)
        gate_seconds = (self._step_metrics["payoff/gate_seconds"] or 0) + waits / self._slots
        self._step_metrics["payoff/gate_seconds"] = gate_seconds
        if self.times_steps:
            self._record_step(gate_seconds)

    def _record_step(self, gate_seconds: float) -> None:
        now = time.perf_counter()
        seconds = now - (self._step_started or now)
        self._step_started = now
        verdict = self.gate.record_step(Timing(seconds, gate_seconds, devices=self.pool.devices))
        self._announcer.see(verdict)
        self._step_metrics |= verdict.metrics()

    def _open_dispatcher(self) -> Dispatcher:
        """Return the dispatcher that all batches share, so one starts on the slots that another frees."""
        pool = self.pool
        self.wake()
        if not self._gate_started:
            self._start_gate()
        if self._dispatcher is None or not self._dispatcher.takes_more:
            self._cancel_episodes()
            self._dispatcher = Dispatcher(pool.workers, self.config.workers, self.plan, None, self.meter)
            self._stream = self._dispatcher.episodes(in_order=True)
        return self._dispatcher

    def _cancel_unrewarded(self) -> None:
        if self._unrewarded and self._unrewarded.batch:
            self.gate.cancel_batch(self._unrewarded.batch)
        self._unrewarded = None

    def _cancel_episodes(self) -> None:
        super()._cancel_episodes()
        while self._submitted:
            batch = self._submitted.pop().batch
            if batch:
                self.gate.cancel_batch(batch)

    def _layers(self) -> tuple[int, ...]:
        if self.mode == "off" or self.config.probes.scorer == "behaviour":
            return ()
        return self.policy.layers

    def _gate_plan(self) -> GatePlan:
        scorers = self.pool.start_scorers(0 if self.mode == "off" else self.config.gate.replicas)
        return GatePlan(scorers=scorers, layers=self._layers())


def _offers_of(tasks: Sequence[str]) -> list[Offer[None]]:
    if isinstance(tasks, str):
        raise ValueError(_NOT_A_BATCH)
    return [Offer(task, row=None) for task in tasks]


def _grouped(episodes: Iterable[Episode], scale: Scale | None = None) -> list[Group]:
    groups = itertools.groupby(episodes, lambda episode: (episode.spec.visit, episode.spec.task))
    return [
        Group(id=visit, task=task, episodes=tuple(members), scale=scale) for (visit, task), members in groups
    ]


def _in_whole_groups(specs: Iterable[EpisodeSpec], size: int) -> Iterator[list[EpisodeSpec]]:
    """Divide episodes into batches of at least `size`, but for the last, without dividing a group."""
    batch: list[EpisodeSpec] = []
    for spec in specs:
        if len(batch) >= size and spec.visit != batch[-1].visit:
            yield batch
            batch = []
        batch.append(spec)
    if batch:
        yield batch


def _refiller(
    dispatcher: Dispatcher, submission: _Submission, spares: Sequence[EpisodeSpec]
) -> Callable[[Episode], None]:
    """Return a callback that starts a spare group each time that a group's worth of episodes is aborted.

    A spare's own abort starts no other, so refills lengthen a step by no more than the wait for a flag.
    """
    groups = deque(list(group) for _, group in itertools.groupby(spares, lambda spec: spec.visit))
    size = len(groups[0])
    aborts = 0

    def refill(episode: Episode) -> None:
        nonlocal aborts
        is_spare = episode.spec.visit >= spares[0].visit
        if is_spare or episode.stop_reason != StopReason.ABORTED:
            return
        aborts += 1
        if groups and aborts % size == 0:
            submission.count += size
            dispatcher.add(groups.popleft())

    return refill
