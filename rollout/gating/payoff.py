"""Estimates whether training gains by the gate, and how much of that gain each of its parts earns."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import islice

from pydantic import BaseModel, PrivateAttr

from .accounts import ratio, weighted_tokens
from .examples import Example
from .outcome import Outcome, advantages_before_skips, turn_advantages
from .scale import Scale, ScaleSums
from .types import Metrics

HALF_LIFE = 512
"""An episode's weight in the payoff halves with every so many later episodes."""
OPEN_GROUPS = 256
LARGEST_GROUP = 64


class Payoff(BaseModel):
    """Estimates the gradient's variance and its cost in tokens, against plain RLOO without aborts.

    The gate sees no gradients, so it assumes that every token adds equal and independent noise. A turn's
    variance is then its tokens times the square of its advantage.
    """

    totals: dict[str, float] = {}
    unfaded: dict[str, float] = {}
    """The same sums, with every episode at its full weight."""
    scale_sums: ScaleSums = ScaleSums()
    _groups: dict[tuple[str, int | None, int], list[tuple[Outcome, Sequence[int]]]] = PrivateAttr(default={})
    """The groups that may still grow. Advantages can be worked out only for a whole group."""

    def add(self, example: Example) -> None:
        outcome = example.outcome
        if outcome.errored or outcome.audit_probability == 0:
            return
        groups = self._groups
        key = (outcome.task, example.group, outcome.rule)
        groups.setdefault(key, []).append((outcome, example.tokens))
        if len(groups[key]) == LARGEST_GROUP:
            self._count(groups.pop(key))
        elif len(groups) > OPEN_GROUPS:
            self._count(groups.pop(next(iter(groups))))

    def close_groups(self, *, open_batches: Container[int]) -> None:
        """Count the oldest groups if their batch is over. It takes two at most, so that no call is slow."""
        for key in list(islice(self._groups, 2)):
            _, _, batch = key
            if batch not in open_batches:
                self._count(self._groups.pop(key))

    def flush(self) -> None:
        """Count the open groups, as if they were whole."""
        for group in self._groups.values():
            self._count(group)
        self._groups.clear()

    def scale(self) -> Scale | None:
        sums = self._with_open_groups().scale_sums
        return sums.estimate() if sums.has_spread else None

    def metrics(self) -> Metrics:
        totals = defaultdict(float, self._with_open_groups().totals)
        tokens = ratio(totals["tokens"], totals["tokens_of_rloo"])
        variance = ratio(totals["variance"], totals["variance_of_rloo"])
        with_aborts = ratio(totals["variance"], totals["variance_without_aborts"])
        net_gain = 1 / (variance * tokens) if variance and tokens else None
        # Each part is measured by turning it off: first the aborts, and then the choice of tasks too.
        with_both = totals["variance_before_skips"] * totals["tokens"]
        with_choice = totals["variance_without_aborts"] * totals["tokens_without_aborts"]
        with_neither = totals["variance_of_baseline"] * totals["tokens_of_rloo"]
        abort_gain = ratio(with_choice, with_both) if with_choice else None
        choice_gain = ratio(with_neither, with_choice)
        baseline_gain = None
        if net_gain and abort_gain and choice_gain:
            baseline_gain = net_gain / (abort_gain * choice_gain)
        return {
            "payoff/token_ratio_estimated": tokens,
            "payoff/learner_token_ratio_estimated": ratio(totals["learner_tokens"], totals["tokens_of_rloo"]),
            "payoff/variance_ratio_estimated": variance,
            "payoff/variance_added_estimated": with_aborts - 1 if with_aborts else with_aborts,
            "payoff/net_gain_estimated": net_gain,
            "payoff/abort_gain_estimated": abort_gain,
            "payoff/choice_gain_estimated": choice_gain,
            "payoff/baseline_gain_estimated": baseline_gain,
        }

    def _with_open_groups(self) -> "Payoff":
        """Count the open groups in a copy, or else each look at the figures would split them."""
        preview = Payoff(totals=self.totals, scale_sums=self.scale_sums.model_copy())
        for group in self._groups.values():
            preview._count(group)
        return preview

    def _count(self, group: list[tuple[Outcome, Sequence[int]]]) -> None:
        totals: dict[str, float] = defaultdict(float)
        kept_rows = []
        outcomes = [outcome for outcome, _ in group]
        rewards = [outcome.steady_reward or 0 for outcome in outcomes]
        others = len(group) - 1
        # Plain RLOO has no baseline for a lone episode, so it is given the running mean, to be fair to it.
        running_mean = ratio(self.totals.get("reward", 0), self.totals.get("episodes", 0)) or 0.0
        for (outcome, tokens), reward, row in zip(
            group, rewards, advantages_before_skips(outcomes), strict=True
        ):
            group_mean = (sum(rewards) - reward) / others if others else running_mean
            kept = [value * weight for value, weight in zip(row, outcome.skip_weights(row), strict=True)]
            kept_rows.append(kept)
            totals["episodes"] += 1
            totals["reward"] += reward
            totals["tokens"] += sum(tokens)
            totals["tokens_without_aborts"] += weighted_tokens(tokens, outcome.audit_turn_weights)
            totals["tokens_of_rloo"] += weighted_tokens(tokens, outcome.turn_weights)
            totals["learner_tokens"] += weighted_tokens(tokens, [value != 0 for value in kept])
            totals["variance"] += weighted_tokens(tokens, [value**2 for value in kept])
            totals["variance_before_skips"] += weighted_tokens(tokens, [value**2 for value in row])
            if outcome.reward is not None:
                weight = outcome.weight * outcome.group_weight
                totals["variance_of_rloo"] += weight * sum(tokens) * (outcome.reward - group_mean) ** 2
                # The baseline is the one that `row` has, so that only the aborts differ.
                unweighted = replace(outcome.without_aborts(), group_weight=1.0)
                unstopped = turn_advantages(unweighted, group_mean if others else 0, others)
                noise = weighted_tokens(tokens, [value**2 for value in unstopped])
                totals["variance_of_baseline"] += weight * noise
                totals["variance_without_aborts"] += weight * outcome.group_weight * noise
        self.totals = _added(self.totals, totals, fade=0.5 ** (len(group) / HALF_LIFE))
        self.unfaded = _added(self.unfaded, totals, fade=1)
        self.scale_sums.add(group, kept_rows)


def _added(totals: dict[str, float], new: dict[str, float], *, fade: float) -> dict[str, float]:
    return {name: fade * totals.get(name, 0) + new.get(name, 0) for name in totals | new}
