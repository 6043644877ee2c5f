"""## Is the gate paying?

How fast a policy learns on a given budget depends on the gradient's variance times its cost. The gate
estimates both, relative to plain RLOO without aborts, in [the metrics](metrics.md) under `payoff/`. If
`payoff/net_gain_estimated` is above 1, the gate is paying.

The gate sees no gradients, so it assumes that every token adds the same noise. Tokens of lost episodes tend
to be noisier, which makes the estimate cautious. Saved tokens become saved time only if
[the freed slots are used](training.md#keeping-the-slots-busy). Lower variance is worth nothing to a batch
that is already large enough, so use it for a smaller batch or a larger step.
"""

# With equal and independent noise in each token, a turn's variance is its tokens times the square of its
# advantage. What an abort hid is estimated from the audits.

from collections import defaultdict

from pydantic import BaseModel, PrivateAttr

from ..types import Metrics, ratio
from .dataset import Example
from .outcome import Outcome, group_credits, skipped

HALF_LIFE = 512
"""Episodes."""
OPEN_GROUPS = 256
LARGEST_GROUP = 64


class Payoff(BaseModel):
    totals: dict[str, float] = {}
    """Sums over episodes, in which the older ones fade."""
    _groups: dict[tuple[str, int | None, int], list[tuple[Outcome, list[int]]]] = PrivateAttr(default={})

    def add(self, example: Example) -> None:
        outcome = example.outcome
        if outcome.audit_probability != 0 and (outcome.aborted or outcome.reward is not None):
            group = self._groups.setdefault(key := (outcome.task, example.group, outcome.rule), [])
            group.append((outcome, example.tokens))
            if len(group) == LARGEST_GROUP or len(self._groups) > OPEN_GROUPS:
                self._count(self._groups.pop(key if len(group) > 1 else next(iter(self._groups))))

    def flush(self) -> None:
        """Take the groups as they stand to be whole."""
        while self._groups:
            self._count(self._groups.pop(next(iter(self._groups))))

    def metrics(self) -> Metrics:
        self.flush()
        totals = defaultdict(float, self.totals)
        variance, tokens = ratio(totals["ours"], totals["plain"]), ratio(totals["run"], totals["whole"])
        added = ratio(totals["ours"], totals["unaborted"])
        return {
            "payoff/token_ratio_estimated": tokens,
            "payoff/learner_token_ratio_estimated": ratio(totals["learnt"], totals["whole"]),
            "payoff/variance_ratio_estimated": variance,
            "payoff/variance_added_estimated": added and added - 1,
            "payoff/net_gain_estimated": 1 / (variance * tokens) if variance and tokens else None,
        }

    def _count(self, group: list[tuple[Outcome, list[int]]]) -> None:
        left, outcomes = 0.5 ** (len(group) / HALF_LIFE), [outcome for outcome, _ in group]
        self.totals = totals = defaultdict(float, {name: left * each for name, each in self.totals.items()})
        values = [each.steady_reward for each in outcomes]
        summed, others = sum(filter(None, values)), len(group) - 1
        usual = ratio(totals["reward"], totals["episodes"]) or 0.0
        for (outcome, tokens), credits, value in zip(group, group_credits(outcomes), values, strict=True):
            mean, kept = (summed - (value or 0)) / others if others else usual, skipped(outcome, credits)
            totals["episodes"] += 1
            totals["reward"] += value or 0
            totals["run"] += sum(tokens)
            totals["whole"] += _dot(tokens, outcome.turn_weights)
            totals["learnt"] += _dot(tokens, list(map(bool, kept)))
            totals["ours"] += _dot(tokens, [each**2 for each in kept])
            if outcome.reward is not None:
                totals["plain"] += outcome.weight * sum(tokens) * (outcome.reward - mean) ** 2
                whole = outcome.unaborted().credits(mean, others)
                totals["unaborted"] += outcome.weight * _dot(tokens, [each**2 for each in whole])


def _dot(tokens: list[int], values: list[float]) -> float:
    return sum(count * value for count, value in zip(tokens, values, strict=True))
