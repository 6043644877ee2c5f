"""Writes the advantages that correct for aborts into a step's rows, in place of verl's own."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig

from ...gating.outcome import Outcome, advantages, pool_rewards
from ..advantages import gae_of_outcomes
from ..batch import spread
from .critic import WEIGHTS
from .rows import Rows


def write_advantages(
    rows: Rows,
    outcomes: Sequence[Outcome],
    turn_starts: Sequence[Sequence[int]],
    algorithm: DictConfig,
    has_critic: bool,
) -> Any:
    """Replace the rows' `advantages`, `returns` and `rm_scores`, and return the new `KVBatchMeta`."""
    rewards = np.array(pool_rewards(outcomes))
    failed = np.isnan(rewards)
    if failed.all():
        raise RuntimeError("no reward of the step is a finite number; check the reward function")
    # verl logs the mean of `rm_scores`, which an error must not move.
    rewards[failed] = rewards[~failed].mean()

    fields = {"rm_scores": rows.on_last_token(rewards)}
    if has_critic:
        fields[WEIGHTS] = spread([outcome.turn_weights for outcome in outcomes], turn_starts, rows.mask)
        fields["advantages"], fields["returns"] = gae_of_outcomes(
            outcomes, turn_starts, rows.mask, rows.read("values"), gamma=algorithm.gamma, lam=algorithm.lam
        )
    if algorithm.adv_estimator != "gae":
        fields["advantages"] = spread(group_advantages(rows.keys, outcomes), turn_starts, rows.mask)
        fields.setdefault("returns", fields["advantages"])
    return rows.write(**fields)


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
