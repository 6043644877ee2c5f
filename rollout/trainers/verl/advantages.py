"""Writes the advantages that correct for aborts into a step's rows, in place of verl's own."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig

from ...gating.outcome import Outcome, advantages
from ..advantages import gae_of_outcomes
from ..batch import spread
from .rows import Rows


def write_advantages(
    rows: Rows,
    outcomes: Sequence[Outcome],
    turn_starts: Sequence[Sequence[int]],
    algorithm: DictConfig,
    has_critic: bool,
) -> Any:
    """Replace the rows' `advantages`, `returns` and `rm_scores`, and return the new `KVBatchMeta`."""
    rewards = np.array([outcome.corrected_reward for outcome in outcomes], np.float64)
    failed = np.isnan(rewards)
    if failed.all():
        raise RuntimeError("no reward of the step is a finite number; check the reward function")
    # verl logs the mean of `rm_scores`, which an error must not move.
    rewards[failed] = rewards[~failed].mean()

    values = rows.read("values") if has_critic else np.zeros(rows.mask.shape)
    if algorithm.adv_estimator == "gae":
        by_token, _ = gae_of_outcomes(
            outcomes, turn_starts, rows.mask, values, gamma=algorithm.gamma, lam=algorithm.lam
        )
    else:
        by_token = spread(group_advantages(rows.keys, outcomes), turn_starts, rows.mask)

    # verl's value loss takes no weights. These advantages hold the audits' weights, so a target that is made
    # from them has the gradient of the weighted loss.
    return rows.write(advantages=by_token, returns=values + by_token, rm_scores=rows.on_last_token(rewards))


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
