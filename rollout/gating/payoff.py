"""Whether the gate is paying now: the gradient's variance times its cost, against plain RLOO with no aborts.

The gate sees no gradients. It takes each token to add equal and independent noise, so that a turn's variance
is its tokens times the square of its advantage. What an abort hid is estimated from the audits.
"""

from collections import defaultdict

from ..types import Metrics, ratio
from .dataset import Example
from .outcome import Outcome, group_credits, skipped

HALF_LIFE = 512
"""Episodes."""
OPEN_GROUPS = 256
LARGEST_GROUP = 64


class Payoff:
    """It describes the latest episodes alone, so it is not saved."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, int | None, int], list[tuple[Outcome, list[int]]]] = {}
        self._totals: defaultdict[str, float] = defaultdict(float)

    def add(self, example: Example) -> None:
        outcome = example.outcome
        if outcome.audit_probability != 0 and (outcome.aborted or outcome.reward is not None):
            group = self._groups.setdefault(key := (outcome.task, example.group, outcome.rule), [])
            group.append((outcome, example.tokens))
            if len(group) == LARGEST_GROUP or len(self._groups) > OPEN_GROUPS:
                self._count(self._groups.pop(key if len(group) > 1 else next(iter(self._groups))))

    def metrics(self) -> Metrics:
        while self._groups:
            self._count(self._groups.pop(next(iter(self._groups))))
        totals = self._totals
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
        totals, outcomes = self._totals, [outcome for outcome, _ in group]
        for name in totals:
            totals[name] *= 0.5 ** (len(group) / HALF_LIFE)
        values = [
            each.reward if each.predicted_reward is None else each.predicted_reward for each in outcomes
        ]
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
