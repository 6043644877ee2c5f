"""Running totals of a collection, as flat slash-named metrics. Every key is there at every tick.

A name with `estimated` in it rests on audits, or on the mean cost of a token. One that needs audits is None
while there are aborts but no audit.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable

from ...calibration.audits import AuditTally, Estimate
from ..config import Config
from ..types import Episode, StopReason, TurnStatus
from .latencies import Latencies
from .tax import TaxTally, ratio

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
        self._held_seconds = self._offered_seconds = self._observer_seconds = 0.0
        self._latencies = Latencies()
        self._tax = TaxTally()

    def start_episode(self) -> None:
        """The clock runs while any episode is playing."""
        with self._lock:
            self._timing_since = self._timing_since or time.monotonic()
            self._counts["slots/active"] += 1

    def add(self, episode: Episode, offered_seconds: float | None = None) -> None:
        """`offered_seconds` is the time since its slot's previous episode; None for one read from disk."""
        with self._lock:
            counts = self._counts
            if offered_seconds is not None:
                counts["slots/active"] -= 1
                if not counts["slots/active"]:
                    self.seconds, self._timing_since = self.elapsed, None
                self._held_seconds += episode.seconds
                self._offered_seconds += offered_seconds
            counts["episodes/total"] += 1
            counts["episodes/retried"] += episode.attempts > 1
            counts["episodes/close_failed"] += episode.close_failed
            counts[f"stop/{episode.stop_reason}"] += 1
            counts["tokens/prefilled"] += episode.prefilled_tokens
            counts["gate/decisions"] += len(episode.scores)
            counts["gate/unanswered"] += sum(map(math.isnan, episode.scores))
            counts["observer/tokens"] += episode.observer_tokens
            self._observer_seconds += episode.observer_seconds
            self._latencies.add(episode.gate_seconds)
            self._tax.add(episode)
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
            seconds, counts, tally = self.elapsed, self._counts, self._tally
            counted = (
                *("episodes/total", "episodes/retried", "episodes/close_failed"),
                *("tokens/generated", "tokens/prefilled", "tokens/malformed"),
                *("gate/decisions", "gate/unanswered", "slots/active", "observer/tokens"),
                *(f"stop/{reason}" for reason in StopReason),
                *(f"turns/{status}" for status in TurnStatus),
                *(f"aborts/round_{number}" for number in range(1, self._config.limits.rounds)),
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
                **self._tax.metrics(tally.success_rate()),
                **self._costs(seconds),
                **{f"gate/latency_p{at}_seconds": self._latencies.percentile(at) for at in (50, 90, 99)},
                "observer/gpu_seconds": self._observer_gpu_seconds,
                "slots/busy_fraction": ratio(self._held_seconds, self._offered_seconds),
                "throughput/episodes_per_second": ratio(counts["episodes/total"], seconds),
                "throughput/tokens_per_second": ratio(counts["tokens/generated"], seconds),
                "time/wall_seconds": seconds,
                "time/gpu_seconds": seconds * self._devices,
            }

    @property
    def elapsed(self) -> float:
        since = self._timing_since
        return self.seconds + (time.monotonic() - since if since else 0)

    @property
    def _observer_gpu_seconds(self) -> float:
        """An observer runs on the first of its worker's GPUs, and the others wait for it."""
        return self._observer_seconds * self._devices / self._config.workers.count

    def _costs(self, seconds: float) -> Metrics:
        """All that was spent, on aborted episodes too, over the successes that were delivered."""
        price, generated = self._config.price, self._counts["tokens/generated"]
        gpu_seconds, successes = seconds * self._devices, self._tally.successes
        money = None if price.million_tokens is None else generated * price.million_tokens / 1e6
        if price.gpu_hour is not None:
            money = gpu_seconds * price.gpu_hour / 3600
        wasted = self._tax.wasted["generated"] / max(1, generated)
        return {
            "cost/money": money,
            "cost/tokens_per_success": ratio(generated, successes),
            "cost/gpu_seconds_per_success": ratio(gpu_seconds, successes),
            "cost/money_per_success": None if money is None else ratio(money, successes),
            "tax/gpu_seconds_estimated": wasted * gpu_seconds,
            "tax/money_estimated": None if money is None else wasted * money,
        }

    def _savings(self, seconds: float) -> Metrics:
        """The tokens, and their fraction, are as they are; the other figures are net of the observer."""
        price, generated = self._config.price, max(1, self._counts["tokens/generated"])
        gpu_seconds = seconds * self._devices
        # The observer overlaps with generation, so on a saturated device its time could be nearly all.
        per_token = max(gpu_seconds - self._observer_gpu_seconds, gpu_seconds / 100) / generated
        observer = self._observer_gpu_seconds / per_token if per_token else 0
        money = None if price.million_tokens is None else price.million_tokens / 1e6
        if price.gpu_hour is not None:
            money = per_token * price.gpu_hour / 3600
        figures: dict[str, Callable[[float], float | None]] = {
            "tokens": lambda saved: saved,
            "fraction": lambda saved: saved / (saved + generated),
            "net_fraction": lambda saved: (saved - observer) / (saved + generated),
            "gpu_seconds": lambda saved: (saved - observer) * per_token,
            "money": lambda saved: None if money is None else (saved - observer) * money,
        }
        return {
            f"saved/{name}_estimated{suffix}": None if saved is None else figure(saved)
            for name, figure in figures.items()
            for suffix, saved in _with_interval("", self._tally.tokens_saved()).items()
        }


def _with_interval(key: str, estimate: Estimate | None) -> Metrics:
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((key, f"{key}_low", f"{key}_high"), values, strict=True))
