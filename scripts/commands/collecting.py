"""One collection into a run's folder, from wherever it was interrupted."""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing

from ...calibration.files import write_json
from ...rollout import Collector, Episode, StopReason, read_episodes
from ...rollout.agent.tasks import draw_episodes
from ...rollout.gating.types import Metrics
from ...rollout.metrics.tracking import Tracker
from ...rollout.runtime.process import collect_garbage_seldom
from ...rollout.storage.runs import RunStore
from .progress import CollectionProgress

log = logging.getLogger(__name__)


def collect_into(
    store: RunStore,
    collector: Collector,
    visits: range,
    tracker: Tracker,
    prefix: str = "",
    extra: Metrics | None = None,
) -> Metrics:
    """Run the visits that the store lacks, and keep its summary current."""
    config = collector.config
    summary_path = store.folder / "summary.json"
    collector.reset_metrics()
    collect_garbage_seldom()
    first = visits.start  # The first visit that is not stored.
    later = set()  # The visits after it that are.
    for episode in read_episodes(store.folder):
        collector.meter.add(episode)
        later.add(episode.spec.visit)
        while first in later:
            later.remove(first)
            first += 1
    resumed = first > visits.start or bool(later)
    if resumed and summary_path.exists():
        collector.meter.seconds = json.loads(summary_path.read_bytes())["time/wall_seconds"]

    def report() -> Metrics:
        metrics = collector.metrics() | (extra or {})
        write_json(summary_path, metrics)
        tracker.log({prefix + key: value for key, value in metrics.items()})
        return metrics

    drawn = draw_episodes(config, range(first, visits.stop), store.manifest.phase)
    total = len(visits) + sum(visit < visits.start for visit in later)  # a run that grew has earlier ones
    reported = time.monotonic()
    try:
        with (
            CollectionProgress(store.manifest.phase, total, collector.metrics) as progress,
            closing(collector.play(spec for spec in drawn if spec.visit not in later)) as episodes,
        ):
            try:
                for episode in _to_keep(episodes, resumed):
                    store.append(episode)
                    progress.update()
                    if time.monotonic() - reported >= config.wandb.interval:
                        reported = time.monotonic()
                        report()
            finally:
                store.flush()  # before the workers are stopped, since SIGKILL may soon follow SIGTERM
    except BaseException:
        _recount(collector, store)
        raise
    finally:
        metrics = report()
    return metrics


def _recount(collector: Collector, store: RunStore) -> None:
    """After a stop, the meter also holds episodes that were cancelled, or that had yet to be stored."""
    seconds = collector.meter.elapsed
    collector.reset_metrics()
    collector.meter.seconds = seconds
    for episode in read_episodes(store.folder):
        collector.meter.add(episode)


def _to_keep(episodes: Iterable[Episode], any_sound: bool) -> Iterator[Episode]:
    """Leave out cancelled episodes, and the errors on which a collection stops. A resume runs them."""
    errors: list[Episode] = []
    warned = False
    for episode in episodes:
        if episode.stop_reason == StopReason.ERROR:
            if not warned:
                log.warning("Episode %s ended in an error: %s", episode.spec.episode_id, episode.error)
            errors.append(episode)
            warned = True
        elif episode.stop_reason != StopReason.CANCELLED:
            yield from errors
            yield episode
            errors = []
            any_sound = True
    if errors and not any_sound:
        raise RuntimeError(f"every episode failed; the last: {errors[-1].error}")
    yield from errors
