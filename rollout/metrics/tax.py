"""The execution tax, after Fireworks AI and Notte: what calls that give no action cost.

A call is *productive* if its reply parsed, even where the environment then refused the action.
"""

from collections import defaultdict

from ..types import Episode, Metrics, StopReason, ratio
from .latencies import Latencies

STEPS = 10
"""The length of the task for which retries are projected."""


class TaxTally:
    """Running totals over episodes, of constant size."""

    def __init__(self, weighted: bool = False) -> None:
        """As for `Meter`."""
        self._weighted = weighted
        self.spent: defaultdict[str, float] = defaultdict(int)
        self.wasted: defaultdict[str, float] = defaultdict(int)
        self._episodes = self._aborted = 0
        self._outcomes: defaultdict[tuple[bool, bool, bool], float] = defaultdict(int)
        """Finished episodes, by whether they wasted a call, succeeded and were audited."""
        self._latencies = Latencies()

    def add(self, episode: Episode) -> None:
        replies = episode.replies
        wasted = [turn for turn in replies if turn.wasted]
        for totals, turns in ((self.spent, replies), (self.wasted, wasted)):
            for turn in turns:
                totals["calls"] += not turn.paused  # an abort hid whether it would have parsed
                totals["prompt"] += turn.start
                totals["prefilled"] += turn.prefilled_tokens
                totals["generated"] += turn.tokens
                totals["seconds"] += turn.seconds
        self._latencies.add(turn.seconds for turn in replies if not turn.paused)
        self._episodes += 1
        self._aborted += episode.stop_reason == StopReason.ABORTED and not self._weighted
        if episode.success is not None:
            self._outcomes[bool(wasted), episode.success, episode.audited] += (
                episode.audit_weight if self._weighted else 1
            )

    def metrics(self, success_rate: float | None) -> Metrics:
        calls, wasted = self.spent["calls"], self.wasted["calls"]
        tax, rate = ratio(wasted, calls - wasted), ratio(wasted, calls)
        kept = 0.0 if tax is None else max(0.0, 1 - tax)
        return {
            "calls/total": calls,
            "calls/productive": calls - wasted,
            "calls/per_episode": ratio(calls, self._episodes),
            "calls/latency_p50_seconds": self._latencies.percentile(50),
            "tax/execution": tax,
            "tax/retry_rate": rate,
            f"tax/retries_in_{STEPS}_steps": None if tax is None else STEPS * tax,  # the tax is r / (1 - r)
            f"tax/retry_chance_in_{STEPS}_steps": None if rate is None else 1 - (1 - rate) ** STEPS,
            **self._share("tokens", "prompt", "generated"),
            **self._share("computed_tokens", "prefilled", "generated"),
            **self._share("seconds", "seconds"),
            "tax/cascade_estimated": self._success_gap(),
            "tax/adjusted_accuracy_estimated": None if success_rate is None else success_rate * kept,
        }

    def _share(self, name: str, *parts: str) -> Metrics:
        wasted, spent = (sum(totals[part] for part in parts) for totals in (self.wasted, self.spent))
        return {f"tax/{name}": wasted, f"tax/{name}_fraction": ratio(wasted, spent)}

    def _success_gap(self) -> float | None:
        """The gate favours episodes without retries, so each audit stands for its share of the aborts."""
        audits = sum(count for (_, _, audited), count in self._outcomes.items() if audited)
        if self._aborted and not audits:
            return None
        rates = []
        for retried in (False, True):
            failures, successes = (
                self._outcomes[retried, success, False]
                + self._outcomes[retried, success, True] * (1 + self._aborted / max(1, audits))
                for success in (False, True)
            )
            if not failures + successes:
                return None
            rates.append(successes / (failures + successes))
        return rates[0] - rates[1]
