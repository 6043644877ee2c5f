"""Estimates what a trainer's loss would have divided by without the gate.

Most losses divide by a batch's tokens, and by the standard deviation of each group's rewards. Both depend on
the gate's random draws, so they would bias the gradient. The same figures from *earlier* batches are
constants. Dividing by those keeps the gradient unbiased, and about as long as the trainer's own.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from .accounts import weighted_tokens
from .outcome import Outcome, advantages

HALF_LIFE = 512
"""An episode's weight in the estimates halves with every so many later episodes."""
LEAST_VARIED_SHARE = 0.1
"""Without a floor, the advantages would grow without limit as the last tasks are solved."""
LARGEST_JUMP = 10
"""A batch's rewards may be this many times as far apart as earlier ones, before its own spread counts."""

Group = Sequence[tuple[Outcome, Sequence[float]]]
"""Each episode's outcome, and the tokens that each of its turns generated."""


class Scale(NamedTuple):
    """What your loss would have divided by without the gate, as estimated from earlier episodes.

    [Keeping your scale](advantages.md#keeping-your-scale) shows how to use it.
    """

    group_std: float
    """Divide the advantages by this, where you divided them by each group's standard deviation."""
    batch_std: float
    """Divide them by this, where you divided them by the standard deviation of a whole batch's rewards."""
    tokens: float
    """The mean number of tokens that an episode generates without the gate."""
    episodes: float
    """How many episodes each one that runs stands for. It is above 1 where groups are passed over."""
    varied_share: float
    """The share of those tokens that are in groups whose rewards differ, which dynamic sampling keeps."""
    trained_share: float
    """The tokens that have an advantage under the gate, as a share of those generated without it."""

    def loss_tokens(self, episodes: int) -> float:
        """Return what to divide a summed loss by, in place of the tokens of a step of so many episodes.

        Count the episodes that you planned, without any that refill freed slots.
        """
        return episodes * self.episodes * self.tokens


class ScaleSums(BaseModel):
    """Holds fading sums over whole groups. Each counts for all the groups that it stands for."""

    totals: dict[str, float] = {}

    def add(self, group: Group, advantages_by_turn: Sequence[Sequence[float]]) -> None:
        """Count a group without its errors, given the advantages that it is trained on."""
        outcomes = [outcome for outcome, _ in group]
        size = len(group)
        weight = statistics.fmean(outcome.group_weight for outcome in outcomes)
        rewards = _likely_rewards(outcomes)
        mean = statistics.fmean(rewards)
        squared_errors = sum((reward - mean) ** 2 for reward in rewards)
        is_varied = len(set(rewards)) > 1 and not all(outcome.aborted for outcome in outcomes)
        std = (squared_errors / (size - 1)) ** 0.5 if is_varied else 0.0
        tokens = sum(weighted_tokens(by_turn, outcome.turn_weights) for outcome, by_turn in group)

        fade = 0.5 ** (size / HALF_LIFE)
        totals = defaultdict(float, {name: fade * total for name, total in self.totals.items()})
        totals["episodes"] += size
        totals["weighted_episodes"] += weight * size
        totals["reward"] += weight * size * mean
        totals["squared_reward"] += weight * (squared_errors + size * mean**2)
        # Each is a group's advantages times its rewards, which is how far it moves the policy.
        totals["pull_of_rloo"] += weight * size * std**2
        totals["pull_of_grpo"] += weight * (size - 1) * std
        totals["tokens"] += tokens
        totals["varied_tokens"] += tokens if is_varied else 0
        for (_, by_turn), row in zip(group, advantages_by_turn, strict=True):
            totals["trained_tokens"] += weighted_tokens(by_turn, [value != 0 for value in row])
        self.totals = dict(totals)

    def add_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Count a group by its outcomes alone, which do not say how their tokens fell among their turns."""
        counted = [outcome for outcome in outcomes if outcome.turns and not outcome.errored]
        if counted:
            group = [(each, [each.tokens / each.turns] * each.turns) for each in counted]
            self.add(group, advantages(counted))

    @property
    def has_spread(self) -> bool:
        """Whether the rewards have differed at all, beyond rounding."""
        return self._reward_variance() > 0

    def estimate(self) -> Scale:
        """Return the scale. A figure of which nothing is known is 1."""
        totals = defaultdict(float, self.totals)
        episodes = totals["weighted_episodes"]
        tokens = totals["tokens"]
        if not (episodes and tokens):
            return Scale(group_std=1, batch_std=1, tokens=1, episodes=1, varied_share=1, trained_share=1)
        batch_std = self._reward_variance() ** 0.5 or 1.0
        pull = totals["pull_of_grpo"]
        varied_share = totals["varied_tokens"] / tokens
        trained_share = totals["trained_tokens"] / tokens
        if varied_share < LEAST_VARIED_SHARE:  # the two are lifted together, which keeps their ratio
            trained_share = LEAST_VARIED_SHARE * (trained_share / varied_share if varied_share else 1)
            varied_share = LEAST_VARIED_SHARE
        return Scale(
            group_std=totals["pull_of_rloo"] / pull if totals["pull_of_rloo"] else batch_std,
            batch_std=batch_std,
            tokens=tokens / episodes,
            episodes=episodes / totals["episodes"],
            varied_share=varied_share,
            trained_share=trained_share or varied_share,
        )

    def _reward_variance(self) -> float:
        episodes = self.totals.get("weighted_episodes")
        if not episodes:
            return 0.0
        mean_square = self.totals["squared_reward"] / episodes
        variance = mean_square - (self.totals["reward"] / episodes) ** 2
        return variance if variance > 1e-12 * mean_square else 0.0


def step_scale(earlier: Scale | None, groups: Iterable[Sequence[Outcome]]) -> Scale:
    """Return the scale for these groups, which is the earlier one as long as there is one that will do.

    Where rewards have so far differed only by a small penalty, the first success would otherwise get an
    advantage in the hundreds.
    """
    sums = ScaleSums()
    for outcomes in groups:
        sums.add_outcomes(outcomes)
    own = sums.estimate()
    if earlier is None:
        return own
    if not sums.has_spread:
        return earlier
    group_std = own.group_std if sums.totals["pull_of_rloo"] else 0.0
    return earlier._replace(
        group_std=max(earlier.group_std, group_std / LARGEST_JUMP),
        batch_std=max(earlier.batch_std, own.batch_std / LARGEST_JUMP),
    )


def _likely_rewards(outcomes: Sequence[Outcome]) -> list[float]:
    """Take each aborted episode for a failure, as nearly all would have been, unless its group says not."""
    known = [outcome.reward for outcome in outcomes if outcome.reward is not None]
    rewards = []
    for outcome in outcomes:
        if outcome.reward is not None:
            rewards.append(outcome.reward)
        elif _would_end_alike(outcome, known):
            rewards.append(known[0])
        else:
            rewards.append(min([outcome.predicted_reward or 0.0, *known]))
    return rewards


def _would_end_alike(aborted: Outcome, known: Sequence[float]) -> bool:
    """Whether the finished episodes all have one reward, and the aborted one would probably have had it too.

    Its forecast did not see how the others ended. Each raises its odds, and the more so on a job whose
    groups seldom vary.
    """
    if len(set(known)) != 1:
        return False
    forecast = aborted.predicted_reward or 0.0
    odds_factor = 1 + len(known) * (1 - aborted.within_groups) / max(1e-4, aborted.within_groups)
    return forecast * odds_factor > known[0] - forecast
