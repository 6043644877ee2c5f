"""Advantages for the rows of verl's own loops, gated or not, from their outcomes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...gating.outcome import Outcome, advantages
from ...types import StopReason
from ..batch import Batch


def responses_as_batch(
    outcomes: Sequence[Outcome], starts: Sequence[Sequence[int]], mask: np.ndarray
) -> Batch:
    """What `gae` and `spread` read. `mask` is `[episodes, response tokens]`, and each reply has its start."""
    usable = np.array([each.aborted or each.reward is not None for each in outcomes])
    mask, blank, zeros = (mask > 0) & usable[:, None], np.zeros(mask.shape), np.zeros(len(outcomes), np.int64)
    return Batch(
        token_ids=blank,
        loss_mask=mask,
        after_flag=np.zeros_like(mask),
        logprobs=blank,
        lengths=zeros,
        prompt_lengths=zeros,
        rewards=np.array([each.reward for each in outcomes], np.float64),
        predicted_rewards=np.array([each.predicted_reward for each in outcomes], np.float64),
        audit_weights=np.array([each.weight for each in outcomes]),
        groups=zeros,
        stop_reasons=tuple(StopReason.ABORTED if each.aborted else StopReason.TRUNCATED for each in outcomes),
        policy_versions=zeros,
        outcomes=tuple(outcomes),
        turn_starts=tuple(starts),
    )


def group_advantages(keys: Sequence[str], outcomes: Sequence[Outcome]) -> list[list[float]]:
    """For each row, a number for each turn. verl's keys are `{group}_{sample}_{part}`.

    A loop may return an episode in several parts. As in verl, they count once, by the last part's reward.
    """
    places = [key.rsplit("_", 2) for key in keys]
    groups: dict[str, dict[str, Outcome]] = defaultdict(dict)
    for (group, sample, _), outcome in sorted(
        zip(places, outcomes, strict=True), key=lambda row: int(row[0][2])
    ):
        groups[group][sample] = outcome
    found = {group: dict(zip(own, advantages(own.values()), strict=True)) for group, own in groups.items()}
    return [found[group][sample] for group, sample, _ in places]
