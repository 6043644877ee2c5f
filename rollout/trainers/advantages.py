"""Advantages for each token of a batch, from the outcomes of its episodes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..gating.outcome import Outcome
from ..gating.outcome import advantages as group_advantages
from .batch import Batch, spread


def grpo_advantages(batch: Batch) -> np.ndarray:
    """Return [the advantages](advantages.md) of each group for each token, as `[episodes, tokens]`.

    They are in units of the reward. Sum the loss over tokens, and divide by the figures of `batch.scale`,
    which aborts do not change. An episode that is alone in its group, and has no forecast, gets the
    baseline 0.
    """
    outcomes = batch.current_outcomes()
    groups: dict[int, list[int]] = defaultdict(list)
    for row in np.flatnonzero(batch.usable).tolist():
        groups[batch.groups[row]].append(row)
    by_turn: list[list[float]] = [[] for _ in outcomes]
    for rows in groups.values():
        found = group_advantages(outcomes[row] for row in rows)
        for row, advantages in zip(rows, found, strict=True):
            by_turn[row] = advantages
    return spread(by_turn, batch.turn_starts, batch.loss_mask)


def gae(
    batch: Batch, values: np.ndarray, gamma: float = 1.0, lam: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return PPO's advantages and value targets from your critic's `values`, all `[episodes, tokens]`.

    A token's value is that of the state from which it was sampled. Steps are the policy's tokens, and the
    whole reward comes with the last. Weight the value loss by `batch.token_weights`. To get the gate's
    baseline for each turn too, let your critic predict what to add to `batch.token_forecasts`.

    Where an episode's chance of going on falls by a factor p, the λ-return T from there becomes
    `v + (T - v) / p`, or v after an abort, where v is the gate's forecast. Each advantage is then divided by
    the chance of reaching its turn. The expected gradient is the one without aborts, for any `gamma` and
    `lam`.
    """
    outcomes = batch.current_outcomes()
    return gae_of_outcomes(outcomes, batch.turn_starts, batch.loss_mask, values, gamma=gamma, lam=lam)


def gae_of_outcomes(
    outcomes: Sequence[Outcome],
    turn_starts: Sequence[Sequence[int]],
    mask: np.ndarray,
    values: np.ndarray,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Do what `gae` does, for a trainer that lays out its own arrays. `spread` describes the layout."""
    if values.shape != mask.shape:
        raise ValueError(f"values have the shape {values.shape}, and the batch {mask.shape}")
    weights = spread([outcome.turn_weights for outcome in outcomes], turn_starts, mask)
    forecasts = spread([_forecasts_after_turns(outcome) for outcome in outcomes], turn_starts, mask)
    counted = weights > 0  # the policy's tokens, but for those of an episode that ended in an error

    # Walk back from the end, in all episodes at once. The first step back is from the reward, whose weight
    # is 0 after an abort.
    advantages = np.zeros(values.shape)
    returns = np.array([outcome.reward or 0.0 for outcome in outcomes])
    later_weight = np.array([outcome.weight * outcome.group_weight for outcome in outcomes])
    for position in np.flatnonzero(counted.any(axis=0))[::-1]:
        here = counted[:, position]
        weight = weights[:, position]
        forecast = forecasts[:, position]
        value = values[:, position]
        # Where the chance of going on fell after this token, what came later stands for more episodes.
        gain = later_weight / np.where(here, weight, 1)
        returns = np.where(here & (gain != 1), forecast + gain * (returns - forecast), returns)
        advantages[:, position] = np.where(here, returns - value, 0)
        returns = np.where(here, gamma * (value + lam * advantages[:, position]), returns)
        later_weight = np.where(here, weight, later_weight)
    return advantages * weights, np.where(counted, advantages + values, 0)


def learner_weights(batch: Batch, advantages: np.ndarray) -> np.ndarray:
    """Return 0 for the turns that the learner may skip, and else 1 over a turn's chance of being kept.

    The result is `[episodes, tokens]`. To [skip turns](advantages.md#a-learner-that-skips) with `gae`,
    multiply the policy and value terms by it before `micro_batches`. `grpo_advantages` includes it already.
    With a KL or entropy term, skip nothing: a small advantage would give that term a large weight.
    """
    by_turn = []
    for outcome, starts, row in zip(batch.outcomes, batch.turn_starts, np.abs(advantages), strict=True):
        largest_in_turn = np.maximum.reduceat(row, starts).tolist() if starts else []
        by_turn.append(outcome.skip_weights(largest_in_turn))
    return spread(by_turn, batch.turn_starts, batch.loss_mask)


def _forecasts_after_turns(outcome: Outcome) -> Sequence[float]:
    """They are read only where the chance of going on fell. If it fell once, that was at the flag."""
    return outcome.forecasts[1:] or [outcome.predicted_reward or 0.0]
