"""Writes the advantages that correct for aborts into a step's rows, in place of verl's own."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig

from ...gating.outcome import Outcome, advantages, pool_rewards
from ...gating.scale import LARGEST_JUMP, Scale, ScaleSums, step_scale
from ..advantages import gae_of_outcomes
from ..batch import spread
from .losses import WEIGHTS
from .rows import Rows, uid_of


class AdvantageWriter:
    """Scales the advantages as verl would, but by figures from earlier steps, which aborts cannot change."""

    def __init__(self, verl: DictConfig, *, has_critic: bool, samples_dynamically: bool) -> None:
        self._algorithm = verl.algorithm
        self._has_critic = has_critic
        self._samples_dynamically = samples_dynamically
        is_grpo = verl.algorithm.adv_estimator == "grpo" and verl.actor_rollout_ref.rollout.n > 1
        self._divides_by_std = is_grpo and verl.algorithm.get("norm_adv_by_std_in_grpo", True)
        self._moments: np.ndarray | None = None
        """The mean and the variance of GAE's advantages in earlier steps, of which the last counts half."""

    def write(
        self, rows: Rows, outcomes: Sequence[Outcome], turn_starts: Sequence[Sequence[int]], scale: Scale
    ) -> Any:
        """Replace the rows' `advantages`, `returns` and `rm_scores`, and return the new `KVBatchMeta`."""
        rewards = np.array(pool_rewards(outcomes))
        failed = np.isnan(rewards)
        if failed.all():
            raise RuntimeError("no reward of the step is a finite number; check the reward function")
        # verl logs the mean of `rm_scores`, which an error must not move.
        rewards[failed] = rewards[~failed].mean()

        algorithm = self._algorithm
        weights = spread([outcome.turn_weights for outcome in outcomes], turn_starts, rows.mask)
        by_token = spread(group_advantages(rows.keys, outcomes), turn_starts, rows.mask)
        returns = by_token
        if self._has_critic:
            values = rows.read("values")
            by_critic, returns = gae_of_outcomes(
                outcomes, turn_starts, rows.mask, values, gamma=algorithm.gamma, lam=algorithm.lam
            )
            if algorithm.adv_estimator == "gae":
                by_token = self._whitened(by_critic, weights)
        if self._divides_by_std:
            by_token = by_token / scale.group_std
        if self._samples_dynamically:  # the job took a mean over the groups whose rewards differ
            by_token = by_token / scale.varied_share
        # Where groups were passed over, a step stands for more episodes than the loss divides by.
        fields = {"advantages": by_token / scale.episodes, WEIGHTS: weights / scale.episodes}
        return rows.write(rm_scores=rows.on_last_token(rewards), returns=returns, **fields)

    def _whitened(self, advantages: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Both arrays are `[episodes, tokens]`, and the advantages hold the weights already."""
        counted = weights > 0
        unweighted = advantages[counted] / weights[counted]
        mean = float(np.average(unweighted, weights=weights[counted]))
        moments = np.array([mean, np.average((unweighted - mean) ** 2, weights=weights[counted])])
        earlier = moments if self._moments is None else self._moments
        self._moments = (earlier + moments) / 2
        earlier_mean, earlier_variance = earlier
        variance = max(earlier_variance, moments[1] / LARGEST_JUMP**2)  # for a success after a long wait
        # A mean that is the same for every token is a baseline like any other.
        return (advantages - earlier_mean * weights) / np.sqrt(variance + 1e-8)


class StepScales:
    """Gives each step its scale. The gate's own knows nothing of rows that another loop has run."""

    def __init__(self) -> None:
        self._all_rows = ScaleSums()
        self._has_other_rows = False

    def take(
        self, keys: Sequence[str], outcomes: Sequence[Outcome], *, of_gate: Scale | None, all_gated: bool
    ) -> Scale:
        """Return the scale for a step's rows, and then count them."""
        self._has_other_rows |= not all_gated
        earlier = of_gate
        if self._has_other_rows:
            earlier = self._all_rows.estimate() if self._all_rows.has_spread else None
        groups = defaultdict(list)
        for key, outcome in zip(keys, outcomes, strict=True):
            groups[uid_of(key)].append(outcome)
        for group in groups.values():
            self._all_rows.add_outcomes(group)
        return step_scale(earlier, groups.values())


def group_advantages(keys: Sequence[str], outcomes: Sequence[Outcome]) -> list[list[float]]:
    """Return each row's advantages, a number for each turn. verl's keys are `{group}_{sample}_{part}`.

    A user's loop may return an episode in several parts. As in verl, they count once, by the last one.
    """
    places = [key.rsplit("_", 2) for key in keys]
    groups: dict[str, dict[str, Outcome]] = defaultdict(dict)
    for row in sorted(range(len(keys)), key=lambda row: int(places[row][2])):
        group, sample, _ = places[row]
        groups[group][sample] = outcomes[row]

    by_episode = {}
    for group, members in groups.items():
        for sample, by_turn in zip(members, advantages(members.values()), strict=True):
            by_episode[group, sample] = by_turn
    return [by_episode[group, sample] for group, sample, _ in places]
