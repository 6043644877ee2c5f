"""Records how an episode ended, and turns outcomes into advantages that give an unbiased gradient.

An aborted episode has no reward. Scoring it as 0 would teach the policy to evade the gate, and dropping it
would bias the baseline. Instead, let v(t) be the gate's forecast of the reward before turn t, with the reward
R itself as the forecast after the last turn. Let s(t) be the chance that the episode had of running turn t:

    advantage(t) = the sum, over the turns u >= t that were run, of (v(u + 1) - v(u)) / s(u)

Turn u is run with the chance s(u), so each term's mean over the gate's draw is v(u + 1) - v(u), and the sum's
mean is R - v(t). That is the reward less a baseline that was fixed before the turn, so the mean gradient is
the one without aborts, however poor the forecasts are. Better forecasts only lower its variance.

Passing over a whole group is the same operation as aborting an episode: the gate sets a chance, draws, and
weights whatever runs by 1 over that chance. So each advantage is also multiplied by its group's weight.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from .types import Counted

NO_AUDITS = (
    "episodes were aborted with audit_probability=0, so nothing can correct for them and the gradient would "
    "be biased; training needs audit_probability above 0"
)

LARGEST_REWARD = 1e30
"""Sums and squares of larger rewards would overflow, and spoil every other episode's figures."""


def checked_reward(reward: Any) -> float:
    try:
        number = float(reward)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= LARGEST_REWARD:
        raise ValueError(
            f"a reward must be a finite number, of at most {LARGEST_REWARD:g} in size, not {reward!r:.60}"
        )
    return number


def checked_success(success: Any) -> bool | None:
    """Take what equals True or False, as a NumPy bool or the number 1 does. None means that it is unknown."""
    if success is None or (isinstance(success, float) and math.isnan(success)):  # NaN is a table's None
        return None
    if success not in (True, False):
        raise ValueError(f"success must be True or False, not {success!r:.60}")
    return bool(success)


def is_success(reward: float, success_at: float) -> bool:
    """Whether a reward is a success. It forgives rounding, by which ten rewards of 0.1 fall short of 1."""
    return reward >= success_at - 1e-6 * abs(success_at) - 1e-12


def is_all_or_nothing(reward: float) -> bool:
    """Return whether a reward is plainly a failure's or plainly a success's."""
    return reward <= 0 or math.isclose(reward, 1, rel_tol=1e-6)


@dataclass(frozen=True)
class Outcome:
    """How an episode ended, from `Session.finish`.

    Most loops read only `reward` or `corrected_reward`, and pass the outcome to
    [`advantages`](advantages.md). It can be pickled, or sent as JSON with `dataclasses.asdict` and rebuilt
    with `Outcome(**fields)`.
    """

    task: str
    """The task that was given to `start`."""
    turns: int
    """How many turns were run."""
    reward: float | None
    """The reward, or None after an abort or an error."""
    success: bool | None
    """What `finish` was told, or else whether the reward reached `success_at`. None without a reward."""
    aborted: bool = False
    """Whether the gate stopped the episode."""
    flag_turn: int | None = None
    """The turn, from 1, after which it was flagged, or None. Older runs may hold 0, for a skip."""
    audit_probability: float | None = None
    """If it was flagged, the chance that it had of running to its end, or past the turn where it was aborted.
    """
    predicted_reward: float | None = None
    """The gate's forecast of the reward at the flag."""
    tokens: int = 0
    """How many tokens it generated."""
    counted: Counted = "tokens"
    """Where that count came from: `tokens`, `usage` or `characters`."""
    rule: int = 0
    """The number of the gate's batch that scored it. Later batches may have learnt from it."""
    forecasts: Sequence[float] = ()
    """The forecast reward after 0, 1, 2, ... turns. With `baseline="group"`, only those from the flag on
    count."""
    variances: Sequence[float] = ()
    """The reward's forecast variance at the same points. Empty with `baseline="group"`."""
    chances: Sequence[float] = ()
    """The chance of going on at the same points. This and `forecasts` may be empty if it fell at most once.
    """
    skip_below: float = 0.0
    """The size of advantage under which the learner may skip the episode's last turns."""
    skip_draw: float = 0.0
    """The random draw for that skip: those turns are skipped while under `skip_below * skip_draw` in size."""
    within_groups: float = 1.0
    """The share of the first forecast's error that differs between the episodes of a group."""
    group_weight: float = 1.0
    """1 over the chance that [`wants`](advantages.md#choosing-tasks) had of saying yes to its group. It is 1
    if nobody asked, and 0 if the group was run after a no."""
    counts_partial_credit: bool = False
    """Whether nobody has said what a success is, so that [partial credit counts](#partial-credit)."""

    def __post_init__(self) -> None:
        for name in ("forecasts", "variances", "chances"):  # JSON makes lists of them
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def errored(self) -> bool:
        """Whether it has no reward for some other reason than an abort."""
        return self.reward is None and not self.aborted

    @property
    def credit(self) -> float:
        """How much of a success it counts as in the recall: 1 or 0, or its reward if that is in between."""
        if self.counts_partial_credit and self.reward is not None and not self.success:
            return max(0.0, self.reward)
        return float(bool(self.success))

    @property
    def audited(self) -> bool:
        """Whether it was flagged, and still ran to its end."""
        return self.flag_turn is not None and self.reward is not None

    @property
    def weight(self) -> float:
        """How many started episodes its reward stands for: 1, more for an audit, and 0 if it has none."""
        if self.reward is None:
            return 0.0
        return 1 / (self.audit_probability or 1)

    @property
    def turn_weights(self) -> list[float]:
        """For each turn, 1 over its chance of being run. Multiply a KL, entropy or value term by it."""
        return [self.group_weight * weight for weight in self.audit_turn_weights]

    @property
    def audit_turn_weights(self) -> list[float]:
        """The `turn_weights` without the group's weight."""
        if self.errored:
            return [0.0] * self.turns
        _, weights = _forecasts_and_weights(self)
        return weights[: self.turns]

    @property
    def corrected_reward(self) -> float | None:
        """For trainers that take one number: a reward whose mean is the true one's. None after an error.

        It includes the `group_weight`, so in that mean a group that was passed over counts as 0.
        """
        estimated = self.estimated_reward
        return None if estimated is None else self.group_weight * estimated

    @property
    def estimated_reward(self) -> float | None:
        """The `corrected_reward` without the group's weight. It estimates this episode's own reward."""
        if self.audit_probability == 0:
            raise ValueError(NO_AUDITS)
        if self.flag_turn is None or self.errored:
            return self.reward
        forecasts, weights = _forecasts_and_weights(self)
        return forecasts[self.flag_turn] + _weighted_changes(forecasts, weights, self.reward)[self.flag_turn]

    @property
    def steady_reward(self) -> float | None:
        """A less noisy `estimated_reward`, for the rest of its group's baselines."""
        estimated = self.estimated_reward
        if estimated is None or self.predicted_reward is None:
            return estimated
        # The estimated reward is noisy, so it is mixed in only as far as the outcome was still open at the
        # flag. That share depends on no draw and no budget, so the mean is the same whatever the others did.
        share = _uncertainty(self, self.flag_turn or 0) if self.variances else 0
        return self.predicted_reward + share * (estimated - self.predicted_reward)

    def skip_weights(self, advantages: Sequence[float]) -> list[float]:
        """Return, for each turn, 0 if the learner skips it, or else 1 over its chance of being kept."""
        if not self.skip_below:
            return [1.0] * len(advantages)
        # A learner saves time only on an episode's tail, so a turn is kept whenever a later one is.
        largest_to_come = list(accumulate(map(abs, reversed(advantages)), max))[::-1]
        chances = [min(1, size / self.skip_below) for size in largest_to_come]
        return [1 / chance if self.skip_draw < chance else 0.0 for chance in chances]

    def with_reward(self, reward: float, success_at: float, success: bool | None = None) -> Self:
        """Return the outcome with this reward. Unless `success` is given, reaching `success_at` decides."""
        reward = checked_reward(reward)
        success = checked_success(success)
        return replace(
            self,
            reward=reward,
            success=is_success(reward, success_at) if success is None else success,
            counts_partial_credit=self.counts_partial_credit and success is None and success_at == 1,
        )

    def without_aborts(self) -> Self:
        """Return a finished episode's outcome as it would have been in shadow mode."""
        chance = None if self.audit_probability is None else 1.0
        return replace(self, audit_probability=chance, chances=[1.0] * len(self.chances))


def pool_rewards(outcomes: Sequence[Outcome]) -> list[float]:
    """Return rewards to log, whose plain mean estimates what the mean reward would be without the gate.

    They are the `estimated_reward`s, moved away from their mean by their groups' weights. An error has NaN.
    """
    rewards = np.array([outcome.estimated_reward for outcome in outcomes], dtype=float)
    known = ~np.isnan(rewards)
    weights = np.array([outcome.group_weight for outcome in outcomes])
    if not weights[known].any() or np.ptp(weights[known]) == 0:
        return rewards.tolist()
    mean = np.average(rewards[known], weights=weights[known])
    return (mean + (rewards - mean) * weights / weights[known].mean()).tolist()


def advantages(outcomes: Iterable[Outcome]) -> list[list[float]]:
    """For the outcomes of one group, return each episode's advantages: a number for each assistant turn.

    Give every token of a turn that turn's number, sum the loss over tokens, and divide by a constant. An
    episode that ended in an error gets zeros. An episode that is alone in its group, and has no forecast,
    gets the baseline 0. Raises `ValueError` if episodes were aborted with `audit_probability=0`.
    """
    group = list(outcomes)
    rows = []
    for outcome, row in zip(group, advantages_before_skips(group), strict=True):
        rows.append([value * weight for value, weight in zip(row, outcome.skip_weights(row), strict=True)])
    return rows


def advantages_before_skips(group: Sequence[Outcome]) -> list[list[float]]:
    estimated = [outcome.estimated_reward for outcome in group]
    for_baselines = [outcome.steady_reward for outcome in group]
    rows = []
    for own, outcome in enumerate(group):
        others = []
        for index, other in enumerate(group):
            # A later batch's scorer may have learnt from this very episode, so its forecasts are no safe
            # baseline. The mean of its estimated reward is the same under any scorer.
            reward = estimated[index] if other.rule > outcome.rule else for_baselines[index]
            if index != own and reward is not None:
                others.append(reward)
        rows.append(turn_advantages(outcome, sum(others) / max(1, len(others)), len(others)))
    return rows


def turn_advantages(outcome: Outcome, group_mean: float, others: int) -> list[float]:
    """Return one episode's advantages, given the mean reward of so many other episodes of its group."""
    if outcome.errored:
        return [0.0] * outcome.turns
    forecasts, weights = _forecasts_and_weights(outcome)
    if not outcome.variances:  # the baseline is the group's mean, up to the flag
        unflagged = len(forecasts) if outcome.flag_turn is None else outcome.flag_turn
        forecasts[:unflagged] = [group_mean] * unflagged
    elif others:
        forecasts = _shifted_toward_group(outcome, forecasts, group_mean, others)
    changes = _weighted_changes(forecasts, weights, outcome.reward)[: outcome.turns]
    return [outcome.group_weight * change for change in changes]


def _forecasts_and_weights(outcome: Outcome) -> tuple[list[float], list[float]]:
    """Return v and 1 / s after 0, 1, 2, ... turns. An abort's last weight is 0, as that turn never ran."""
    if outcome.audit_probability == 0:
        raise ValueError(NO_AUDITS)
    chances = list(outcome.chances)
    if not chances:  # the chance fell once at most, at the flag
        chances = [1.0] * (outcome.flag_turn or 0) + [outcome.audit_probability or 1]
    forecasts = list(outcome.forecasts) or [outcome.predicted_reward or 0.0] * len(chances)
    weights = [1 / chance for chance in chances[:-1]] + [outcome.weight]
    # The last forecast and the last chance hold for all the turns that came after them.
    unchecked = outcome.turns - len(weights)
    return forecasts + forecasts[-1:] * unchecked, weights + weights[-1:] * unchecked


def _weighted_changes(forecasts: list[float], weights: list[float], reward: float | None) -> list[float]:
    """Return the sum in this module's formula, from each turn on."""
    following = [*forecasts[1:], reward or 0.0]
    changes = [weight * (new - old) for old, new, weight in zip(forecasts, following, weights, strict=True)]
    return list(accumulate(reversed(changes)))[::-1]


def _shifted_toward_group(
    outcome: Outcome, forecasts: list[float], group_mean: float, others: int
) -> list[float]:
    """Shift each forecast toward the group's mean reward, by less as the outcome becomes certain."""
    within = outcome.within_groups
    # The group's mean reveals the part of the first forecast's error that all its episodes share.
    shared = others * (1 - within)
    shift = (group_mean - forecasts[0]) * shared / (shared + within)
    shifted = []
    for turn, forecast in enumerate(forecasts):
        uncertainty = _uncertainty(outcome, turn)
        forecast += shift * uncertainty
        if uncertainty:
            # Where the episodes of a group nearly always end alike, their mean beats any forecast.
            pull = max(0.0, 1 - within * (1 + 1 / others) / uncertainty)
            forecast += pull * (group_mean - forecast)
        shifted.append(forecast)
    return shifted


def _uncertainty(outcome: Outcome, turn: int) -> float:
    """Return the share of the reward's variance that is still left after so many turns."""
    at_start = outcome.variances[0]
    left = outcome.variances[min(turn, len(outcome.variances) - 1)]
    return 1.0 if left >= at_start else left / at_start
