"""## The cost of a token

An abort avoids the generated and prefilled tokens of later turns. It does not avoid the first prompt or idle
time, so those do not count as saved. The transformers engine measures the cost of each kind of token by
regressing the time of a pass on its tokens, and shares a pass's fixed cost among all the slots. The estimate
therefore holds if new episodes take the freed slots.

vLLM and verl's server report no such costs. There, the time spent waiting for replies is spread evenly over
generated and prefilled tokens. That understates the saving if first prompts are long and prefill is cheap.
"""

import math
import threading
import time
from collections import Counter

from ...calibration.audits import AuditTally, Estimate
from ..config import Config
from ..gating.dataset import outcome_of
from ..types import Episode, Metrics, StopReason, TurnStatus, ratio
from .latencies import Latencies
from .tax import TaxTally


class Meter:
    """Running totals of a collection, fed by the dispatcher's thread and read by the caller's.

    Every key is there at every tick. One that needs audits is None while there are aborts but no audit.
    """

    def __init__(self, config: Config, devices: float, weighted: bool = False) -> None:
        """`devices` is the number of GPUs in use, or of workers on a CPU.

        Set `weighted` where flags differ in their chance of an audit. Each audit is then weighted by its own,
        and the estimates that need one chance for all are left out.
        """
        self.seconds = 0.0
        self._config, self.devices, self._weighted = config, devices, weighted
        self._measured: list[float] | None = None
        self._prefilled_after_flag = self._weighted_successes = self._corrected_reward = 0.0
        self._lock = threading.Lock()
        self._timing_since: float | None = None
        self._tally = AuditTally()
        self._counts: Counter[str] = Counter()
        self._held_seconds = self._offered_seconds = self._observer_seconds = 0.0
        self._latencies = Latencies()
        self._tax = TaxTally(weighted)

    def start_episode(self) -> None:
        """The clock runs while any episode is running."""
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
            self._measured = episode.token_seconds or self._measured
            counts["turns/paused"] += sum(turn.paused for turn in episode.steps)
            for turn in episode.replies:
                counts["tokens/generated"] += turn.tokens
                counts["tokens/malformed"] += turn.tokens * (turn.status == TurnStatus.MALFORMED)
                counts[f"turns/{turn.status}"] += not turn.paused
            self._add_outcome(episode)

    def _add_outcome(self, episode: Episode) -> None:
        if episode.stop_reason not in (StopReason.ERROR, StopReason.CANCELLED):
            self._weighted_successes += episode.audit_weight * bool(episode.success)
            if self._weighted and episode.audit_probability != 0:
                self._corrected_reward += outcome_of(episode).corrected_reward or 0
        if episode.audited:
            self._prefilled_after_flag += sum(t.prefilled_tokens for t in episode.steps[episode.flag_round :])
        if episode.stop_reason == StopReason.ABORTED:
            self._tally.add_aborted()
            self._counts[f"aborts/round_{episode.calls if episode.chances else episode.flag_round}"] += 1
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
                *(f"aborts/round_{number}" for number in range(not self._weighted, self._config.rounds)),
            )
            success, reward = tally.success_rate(), tally.mean_reward()
            one_chance = {
                "audits/succeeded": tally.audited_successes,
                "audits/tokens_after_flag": tally.tokens_after_flag,
                **self._savings(),
                **_with_interval("recall/estimated", tally.recall()),
            }
            if self._weighted:
                totals, one_chance = (self._weighted_successes, self._corrected_reward), {}
                success, reward = (ratio(total, tally.finished + tally.aborted) for total in totals)
            return {
                **{key: counts[key] for key in counted},
                "episodes/succeeded": tally.successes,
                "episodes/aborted": tally.aborted,
                "episodes/audited": tally.audited,
                **one_chance,
                "success/rate_estimated": success,
                "reward/mean_estimated": reward,
                **self._tax.metrics(success),
                **self._costs(seconds),
                **{f"gate/latency_p{at}_seconds": self._latencies.percentile(at) for at in (50, 90, 99)},
                "observer/gpu_seconds": self._observer_gpu_seconds,
                "slots/busy_fraction": ratio(self._held_seconds, self._offered_seconds),
                "throughput/episodes_per_second": ratio(counts["episodes/total"], seconds),
                "throughput/tokens_per_second": ratio(counts["tokens/generated"], seconds),
                "time/wall_seconds": seconds,
                "time/gpu_seconds": seconds * self.devices,
            }

    @property
    def elapsed(self) -> float:
        since = self._timing_since
        return self.seconds + (time.monotonic() - since if since else 0)

    @property
    def _observer_gpu_seconds(self) -> float:
        """An observer runs on the first of its worker's GPUs, and the others wait for it."""
        return self._observer_seconds * self.devices / self._config.workers.count

    def net_savings(self, tokens: float) -> tuple[float, float, float | None]:
        """What avoiding these generated tokens is worth, less the observer: tokens, device seconds, money."""
        after_flag, observer = self._tally.tokens_after_flag, self._observer_gpu_seconds
        per_token = self._device_seconds(1, self._prefilled_after_flag / max(1, after_flag))
        net, seconds = tokens - (ratio(observer, per_token) or 0), tokens * per_token - observer
        return net, seconds, self._money(net, seconds)

    def _device_seconds(self, generated: float, prefilled: float) -> float:
        """Their marginal cost, which holds neither idle time nor the prefill of other turns.

        For an engine that does not measure it, a prefilled token is taken to cost as much as a generated one.
        Most prefill comes before any flag, so that errs on the low side of a saving.
        """
        workers, spent = self._config.workers, self._tax.spent
        if self._measured:
            return (
                (generated * self._measured[0] + prefilled * self._measured[1]) * self.devices / workers.count
            )
        busy = min(self.elapsed, spent["seconds"] / (workers.count * workers.slots)) * self.devices
        return busy * (generated + prefilled) / max(1, spent["generated"] + spent["prefilled"])

    def _money(self, tokens: float, gpu_seconds: float) -> float | None:
        price = self._config.price
        if price.gpu_hour is not None:
            return gpu_seconds * price.gpu_hour / 3600
        return None if price.million_tokens is None else tokens * price.million_tokens / 1e6

    def _costs(self, seconds: float) -> Metrics:
        """All that was spent, on aborted episodes too, over the successes that were delivered."""
        generated, gpu_seconds = self._counts["tokens/generated"], seconds * self.devices
        money, successes, wasted = (
            self._money(generated, gpu_seconds),
            self._tally.successes,
            self._tax.wasted,
        )
        wasted_seconds = self._device_seconds(wasted["generated"], wasted["prefilled"])
        return {
            "cost/money": money,
            "cost/tokens_per_success": ratio(generated, successes),
            "cost/gpu_seconds_per_success": ratio(gpu_seconds, successes),
            "cost/money_per_success": None if money is None else ratio(money, successes),
            "tax/gpu_seconds_estimated": wasted_seconds,
            "tax/money_estimated": self._money(wasted["generated"], wasted_seconds),
        }

    def _savings(self) -> Metrics:
        """The tokens, and their fraction, are as they are; the other figures are net of the observer."""
        names, figures = ("tokens", "fraction", "net_fraction", "gpu_seconds", "money"), {}
        for suffix, saved in _with_interval("", self._tally.tokens_saved()).items():
            net, *worth = self.net_savings(saved or 0)
            whole = (saved or 0) + max(1, self._counts["tokens/generated"])
            values = [None] * len(names) if saved is None else [saved, saved / whole, net / whole, *worth]
            figures |= {f"saved/{n}_estimated{suffix}": v for n, v in zip(names, values, strict=True)}
        return figures


def _with_interval(key: str, estimate: Estimate | None) -> Metrics:
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((key, f"{key}_low", f"{key}_high"), values, strict=True))
