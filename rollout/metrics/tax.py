"""The execution tax, after Fireworks AI and Notte: what calls that give no action cost.

A call is *productive* if its reply parsed, even where the environment then refused the action.
"""

from collections import defaultdict
from dataclasses import dataclass

from ..gating.accounts import ratio
from ..gating.types import Metrics
from ..types import Episode, Turn
from .latencies import Latencies

STEPS = 10
"""The length of the task for which retries are projected."""


@dataclass
class CallTotals:
    """What a set of model calls took."""

    calls: int = 0
    prompt: int = 0
    """The tokens of their whole prompts, as an API would bill them."""
    prefilled: int = 0
    generated: int = 0
    seconds: float = 0.0

    def add(self, reply: Turn) -> None:
        self.calls += not reply.paused  # an abort hid whether it would have parsed
        self.prompt += reply.start
        self.prefilled += reply.prefilled_tokens
        self.generated += reply.tokens
        self.seconds += reply.seconds

    def costs(self) -> dict[str, float]:
        return {
            "tokens": self.prompt + self.generated,
            "computed_tokens": self.prefilled + self.generated,
            "seconds": self.seconds,
        }


class TaxTally:
    """Running totals over episodes, of constant size."""

    def __init__(self) -> None:
        self.spent = CallTotals()
        self.wasted = CallTotals()
        self._episodes = 0
        self._latencies = Latencies()
        # Both are by whether an episode wasted a call. The gate aborts more of those that did, so each audit
        # counts with its weight.
        self._finished: defaultdict[bool, float] = defaultdict(float)
        self._succeeded: defaultdict[bool, float] = defaultdict(float)

    def add(self, episode: Episode) -> None:
        replies = episode.replies
        for reply in replies:
            self.spent.add(reply)
            if reply.wasted:
                self.wasted.add(reply)
        self._latencies.add(reply.seconds for reply in replies if not reply.paused)
        self._episodes += 1
        wasted_any = any(reply.wasted for reply in replies)
        self._finished[wasted_any] += episode.audit_weight
        if episode.success:
            self._succeeded[wasted_any] += episode.audit_weight

    def metrics(self, success_rate: float | None) -> Metrics:
        """`success_rate` is the estimate for a run without aborts, or None if the audits allow none."""
        productive = self.spent.calls - self.wasted.calls
        tax = ratio(self.wasted.calls, productive)
        retry_rate = ratio(self.wasted.calls, self.spent.calls)
        metrics: Metrics = {
            "calls/total": self.spent.calls,
            "calls/productive": productive,
            "calls/per_episode": ratio(self.spent.calls, self._episodes),
            "calls/latency_p50_seconds": self._latencies.percentile(50),
            "tax/execution": tax,
            "tax/retry_rate": retry_rate,
            # The tax is r / (1 - r), which is also the expected number of retries for each step.
            f"tax/retries_in_{STEPS}_steps": None if tax is None else STEPS * tax,
            f"tax/retry_chance_in_{STEPS}_steps": None
            if retry_rate is None
            else 1 - (1 - retry_rate) ** STEPS,
            "tax/cascade_estimated": None,
            "tax/adjusted_accuracy_estimated": None,
        }
        spent = self.spent.costs()
        for name, wasted in self.wasted.costs().items():
            metrics[f"tax/{name}"] = wasted
            metrics[f"tax/{name}_fraction"] = ratio(wasted, spent[name])
        if success_rate is not None:
            reliability = 0.0 if tax is None else max(0.0, 1 - tax)
            metrics["tax/adjusted_accuracy_estimated"] = success_rate * reliability
            metrics["tax/cascade_estimated"] = self._success_gap()
        return metrics

    def _success_gap(self) -> float | None:
        without_waste = ratio(self._succeeded[False], self._finished[False])
        with_waste = ratio(self._succeeded[True], self._finished[True])
        if without_waste is None or with_waste is None:
            return None
        return without_waste - with_waste
