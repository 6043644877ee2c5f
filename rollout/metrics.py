"""Running totals of a collection, as flat slash-named metrics. Every key is there at every tick.

A name with `estimated` in it rests on audits. Its value is None while there are aborts but no audit.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ..calibration.audits import AuditTally, Estimate
from .config import Config
from .types import Episode, StopReason, TurnStatus

Metrics = dict[str, float | None]


class Meter:
    """Fed by the dispatcher's thread and read by the caller's."""

    def __init__(self, config: Config, devices: float) -> None:
        """`devices` is the number of GPUs in use, or of workers on a CPU."""
        self.seconds = 0.0
        self._config, self._devices = config, devices
        self._lock = threading.Lock()
        self._timing_since: float | None = None
        self._tally = AuditTally()
        self._counts: Counter[str] = Counter()
        self._held_seconds = self._offered_seconds = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._timing_since = started = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self.seconds += time.monotonic() - started
                self._timing_since = None

    def start_episode(self) -> None:
        with self._lock:
            self._counts["slots/active"] += 1

    def add(self, episode: Episode, offered_seconds: float | None = None) -> None:
        """`offered_seconds` is the time since its slot's previous episode; None for one read from disk."""
        with self._lock:
            counts = self._counts
            if offered_seconds is not None:
                counts["slots/active"] -= 1
                self._held_seconds += episode.seconds
                self._offered_seconds += offered_seconds
            counts["episodes/total"] += 1
            counts["episodes/retried"] += episode.attempts > 1
            counts["episodes/close_failed"] += episode.close_failed
            counts[f"stop/{episode.stop_reason}"] += 1
            counts["tokens/prefilled"] += episode.prefilled_tokens
            counts["gate/decisions"] += len(episode.scores)
            counts["gate/unanswered"] += sum(map(math.isnan, episode.scores))
            for turn in episode.steps:
                counts["tokens/generated"] += turn.tokens
                counts["tokens/malformed"] += turn.tokens * (turn.status == TurnStatus.MALFORMED)
                counts[f"turns/{turn.status}"] += 1
            self._add_outcome(episode)

    def _add_outcome(self, episode: Episode) -> None:
        if episode.stop_reason == StopReason.ABORTED:
            self._tally.add_aborted()
            self._counts[f"aborts/round_{episode.flag_round}"] += 1
        elif episode.success is not None and episode.reward is not None:
            after_flag = sum(turn.tokens for turn in episode.steps[episode.flag_round :])
            self._tally.add_finished(episode.success, episode.reward, after_flag if episode.audited else None)

    def snapshot(self) -> Metrics:
        with self._lock:
            seconds = self.seconds + (time.monotonic() - self._timing_since if self._timing_since else 0)
            counts, tally = self._counts, self._tally
            counted = (
                *("episodes/total", "episodes/retried", "episodes/close_failed"),
                *("tokens/generated", "tokens/prefilled", "tokens/malformed"),
                *("gate/decisions", "gate/unanswered", "slots/active"),
                *(f"stop/{reason}" for reason in StopReason),
                *(f"turns/{status}" for status in TurnStatus),
                *(f"aborts/round_{number}" for number in range(1, self._config.limits.turns)),
            )
            return {
                **{key: counts[key] for key in counted},
                "episodes/succeeded": tally.successes,
                "episodes/aborted": tally.aborted,
                "episodes/audited": tally.audited,
                "audits/succeeded": tally.audited_successes,
                "audits/tokens_after_flag": tally.tokens_after_flag,
                **self._savings(seconds),
                **_with_interval("recall/estimated", tally.recall()),
                "success/rate_estimated": tally.success_rate(),
                "reward/mean_estimated": tally.mean_reward(),
                "slots/busy_fraction": _ratio(self._held_seconds, self._offered_seconds),
                "throughput/episodes_per_second": _ratio(counts["episodes/total"], seconds),
                "throughput/tokens_per_second": _ratio(counts["tokens/generated"], seconds),
                "time/wall_seconds": seconds,
                "time/gpu_seconds": seconds * self._devices,
            }

    def _savings(self, seconds: float) -> Metrics:
        saved, price = self._tally.tokens_saved(), self._config.price
        generated = max(1, self._counts["tokens/generated"])
        gpu_seconds = seconds * self._devices / generated
        money = None if price.million_tokens is None else price.million_tokens / 1e6
        if price.gpu_hour is not None:
            money = gpu_seconds * price.gpu_hour / 3600
        tokens = _with_interval("", saved)
        metrics: Metrics = {}
        for name, rate in (("tokens", 1), ("gpu_seconds", gpu_seconds), ("money", money)):
            for suffix, value in tokens.items():
                metrics[f"saved/{name}_estimated{suffix}"] = (
                    None if value is None or rate is None else value * rate
                )
        for suffix, value in tokens.items():
            metrics[f"saved/fraction_estimated{suffix}"] = (
                None if value is None else value / (value + generated)
            )
        return metrics


def _with_interval(key: str, estimate: Estimate | None) -> Metrics:
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((key, f"{key}_low", f"{key}_high"), values, strict=True))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
