"""A collection's counts, times and costs. Every estimate from audits comes from `Accounts`."""

import math
import threading
import time
from collections import Counter
from dataclasses import dataclass

from ..config import Config
from ..gating.accounts import Accounts, ratio
from ..gating.types import Metrics
from ..types import Episode, StopReason, TurnStatus
from .latencies import Latencies
from .tax import TaxTally

_COUNTED = (
    "episodes/retried",
    "episodes/close_failed",
    "tokens/malformed",
    "gate/decisions",
    "gate/unanswered",
    "slots/active",
    "observer/tokens",
)
_FROM_ACCOUNTS = (
    "episodes/total",
    "tokens/generated",
    "episodes/succeeded",
    "episodes/aborted",
    "episodes/audited",
    "audits/succeeded",
    "audits/tokens_after_flag",
    "recall/estimated",
    "recall/estimated_low",
    "recall/estimated_high",
    "success/rate_estimated",
    "success/rate_estimated_low",
    "success/rate_estimated_high",
    "reward/mean_estimated",
)
_SAVINGS = ("tokens", "fraction", "net_fraction", "gpu_seconds", "money")


@dataclass(frozen=True)
class Saving:
    """What aborts saved, less the cost of the observer and the judge."""

    tokens: float
    gpu_seconds: float
    money: float | None
    """None if the config names no price."""


class Meter:
    """Running totals of a collection, fed by the dispatcher's thread and read by the caller's.

    Every key is there at every tick, with None for a figure that cannot be given yet.
    """

    def __init__(self, config: Config, devices: float) -> None:
        """`devices` is the number of GPUs in use, or of workers on a CPU."""
        self.devices = devices
        self.accounts = Accounts()
        self.seconds = 0.0
        """The time up to when the clock last stopped. `elapsed` adds the time since it started again."""
        self._config = config
        self._lock = threading.Lock()
        self._timing_since: float | None = None
        self._tax = TaxTally()
        self._gate_latencies = Latencies()
        self._held_seconds = 0.0
        self._offered_seconds = 0.0
        self._observer_seconds = 0.0
        self._prefilled_after_flag = 0
        self._token_seconds: list[float] | None = None
        """The engine's latest cost of a generated and of a prefilled token, if it measures them."""
        keys = list(_COUNTED)
        keys += [f"stop/{reason}" for reason in StopReason]
        keys += [f"turns/{status}" for status in TurnStatus]
        keys += [f"aborts/round_{number}" for number in range(config.rounds)]
        self._keys = keys
        self._counts: Counter[str] = Counter()

    @property
    def elapsed(self) -> float:
        """The time during which any episode was running."""
        since = self._timing_since
        return self.seconds if since is None else self.seconds + time.monotonic() - since

    def start_episode(self) -> None:
        with self._lock:
            if self._timing_since is None:
                self._timing_since = time.monotonic()
            self._counts["slots/active"] += 1

    def add(self, episode: Episode, offered_seconds: float | None = None) -> None:
        """`offered_seconds` is the time since its slot's previous episode; None for one read from disk."""
        with self._lock:
            if offered_seconds is not None:
                self._free_slot(episode.seconds, offered_seconds)
            self._count(episode)
            self.accounts.add(episode.outcome, [turn.tokens for turn in episode.steps])
            if not episode.spec.sample:  # a group is counted by its first episode
                self.accounts.add_answer(episode.outcome.group_weight)
            self._tax.add(episode)
            self._gate_latencies.add(episode.gate_seconds)
            self._observer_seconds += episode.observer_seconds
            self._token_seconds = episode.token_seconds or self._token_seconds
            if episode.audited:
                after_flag = episode.steps[episode.flag_round :]
                self._prefilled_after_flag += sum(turn.prefilled_tokens for turn in after_flag)

    def snapshot(self) -> Metrics:
        with self._lock:
            seconds = self.elapsed
            estimates = self.accounts.metrics()
            return {
                **{key: self._counts[key] for key in self._keys},
                **{key: estimates[key] for key in _FROM_ACCOUNTS},
                **self._savings(),
                **self._tax.metrics(estimates["success/rate_estimated"]),
                **self._costs(seconds * self.devices),
                "tokens/prefilled": self._tax.spent.prefilled,
                "gate/latency_p50_seconds": self._gate_latencies.percentile(50),
                "gate/latency_p90_seconds": self._gate_latencies.percentile(90),
                "gate/latency_p99_seconds": self._gate_latencies.percentile(99),
                "observer/gpu_seconds": self._observer_gpu_seconds,
                "slots/busy_fraction": ratio(self._held_seconds, self._offered_seconds),
                "throughput/episodes_per_second": ratio(self.accounts.episodes, seconds),
                "throughput/tokens_per_second": ratio(self.accounts.generated, seconds),
                "time/wall_seconds": seconds,
                "time/gpu_seconds": seconds * self.devices,
            }

    def net_saving(self, tokens: float) -> Saving:
        """Return what it is worth to have avoided so many generated tokens, with the prefill between them."""
        prefilled_per_token = self._prefilled_after_flag / max(1, self.accounts.tokens_after_flag)
        seconds_per_token = self._gpu_seconds(generated=1, prefilled=prefilled_per_token)
        observer_tokens = ratio(self._observer_gpu_seconds, seconds_per_token) or 0
        net_tokens = tokens - observer_tokens
        net_seconds = tokens * seconds_per_token - self._observer_gpu_seconds
        return Saving(tokens=net_tokens, gpu_seconds=net_seconds, money=self._money(net_tokens, net_seconds))

    def _free_slot(self, held_seconds: float, offered_seconds: float) -> None:
        self._held_seconds += held_seconds
        self._offered_seconds += offered_seconds
        self._counts["slots/active"] -= 1
        if not self._counts["slots/active"]:
            self.seconds = self.elapsed
            self._timing_since = None

    def _count(self, episode: Episode) -> None:
        counts = self._counts
        counts["episodes/retried"] += episode.attempts > 1
        counts["episodes/close_failed"] += episode.close_failed
        counts[f"stop/{episode.stop_reason}"] += 1
        counts["gate/decisions"] += len(episode.scores)
        counts["gate/unanswered"] += sum(map(math.isnan, episode.scores))
        counts["observer/tokens"] += episode.observer_tokens
        counts["turns/paused"] += sum(turn.paused for turn in episode.steps)
        if episode.outcome.aborted:
            counts[f"aborts/round_{episode.calls}"] += 1
        for reply in episode.replies:
            if not reply.paused:
                counts[f"turns/{reply.status}"] += 1
            if reply.status == TurnStatus.MALFORMED:
                counts["tokens/malformed"] += reply.tokens

    def _savings(self) -> Metrics:
        """The saved tokens and their fraction are gross, and the other figures are net of the observer."""
        estimate = self.accounts.tokens_saved()
        if estimate is None:
            return {
                f"saved/{name}_estimated{end}": None for name in _SAVINGS for end in ("", "_low", "_high")
            }
        metrics: Metrics = {}
        for end, tokens in (("", estimate.value), ("_low", estimate.low), ("_high", estimate.high)):
            net = self.net_saving(tokens)
            without_aborts = tokens + max(1, self.accounts.generated)
            metrics[f"saved/tokens_estimated{end}"] = tokens
            metrics[f"saved/fraction_estimated{end}"] = tokens / without_aborts
            metrics[f"saved/net_fraction_estimated{end}"] = net.tokens / without_aborts
            metrics[f"saved/gpu_seconds_estimated{end}"] = net.gpu_seconds
            metrics[f"saved/money_estimated{end}"] = net.money
        return metrics

    def _costs(self, gpu_seconds: float) -> Metrics:
        """All that was spent, on aborted episodes too, is divided by the successes that were delivered."""
        generated = self.accounts.generated
        money = self._money(generated, gpu_seconds)
        successes = self.accounts.succeeded
        wasted = self._tax.wasted
        wasted_seconds = self._gpu_seconds(generated=wasted.generated, prefilled=wasted.prefilled)
        return {
            "cost/money": money,
            "cost/tokens_per_success": ratio(generated, successes),
            "cost/gpu_seconds_per_success": ratio(gpu_seconds, successes),
            "cost/money_per_success": None if money is None else ratio(money, successes),
            "tax/gpu_seconds_estimated": wasted_seconds,
            "tax/money_estimated": self._money(wasted.generated, wasted_seconds),
        }

    @property
    def _observer_gpu_seconds(self) -> float:
        """An observer runs on the first of its worker's GPUs, and the others wait for it."""
        return self._observer_seconds * self.devices / self._config.workers.count

    def _gpu_seconds(self, generated: float, prefilled: float) -> float:
        """Return the marginal cost of these tokens, with neither idle time nor the prefill of other turns."""
        workers = self._config.workers
        if self._token_seconds:
            per_generated, per_prefilled = self._token_seconds
            return (generated * per_generated + prefilled * per_prefilled) * self.devices / workers.count
        # Without the engine's own figures, a prefilled token is taken to cost as much as a generated one.
        # Most prefill comes before any flag, so that errs on the low side of a saving.
        spent = self._tax.spent
        busy = min(self.elapsed, spent.seconds / (workers.count * workers.slots)) * self.devices
        return busy * (generated + prefilled) / max(1, spent.generated + spent.prefilled)

    def _money(self, tokens: float, gpu_seconds: float) -> float | None:
        price = self._config.price
        if price.gpu_hour is not None:
            return gpu_seconds * price.gpu_hour / 3600
        if price.million_tokens is not None:
            return tokens * price.million_tokens / 1e6
        return None
