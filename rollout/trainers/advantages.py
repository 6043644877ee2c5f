"""## A learner that skips

The last turns of a lost episode often have tiny advantages, and the learner (the training pass) can skip
them. A turn is kept for certain if it, or a later turn, has an advantage of at least `skip_below` times the
gap between the mean rewards of success and failure. That limit is lower where a group's episodes end alike.
Any other turn is kept with a chance in proportion to the largest of those advantages, and its advantage is
divided by that chance.

Skipped turns get an advantage of exactly 0, and are always the last of their episode. Time is saved only if
the learner cuts those zeros off, as [`micro_batches`](training.md#micro_batches) and doomcut's TRL trainer
do. Under verl, nothing is skipped. A KL or entropy term needs every token, so set `skip_below=0` if you have
one.
"""

from dataclasses import replace
from typing import get_args

import numpy as np

from ..gating.outcome import NO_AUDITS, skipped
from ..types import Estimator, StopReason
from .batch import Batch


def grpo_advantages(batch: Batch, estimator: Estimator = "unbiased") -> np.ndarray:
    """[The advantages](advantages.md) for each token, as `[episodes, tokens]`, and not scaled.

    Sum the loss over tokens and divide by a constant, since aborts change the number of tokens. An episode
    that is alone in its group, and has no forecast, takes the rest of the batch as its baseline.

    The estimators `drop` and `zero` (`training.estimator` in a config) leave aborted episodes out, or give
    them the reward 0. **Both are biased**, and exist for comparison. They use the group's baseline, and in a
    config they also set `stopping="one_coin"`.
    """
    batch = as_seen_by(batch, estimator)
    if outcomes := batch.current_outcomes():
        steady = np.array([each.steady_reward for each in outcomes], np.float64)
        rows = zip(
            outcomes, *(a.tolist() for a in _others_mean(steady, batch.groups, batch.usable)), strict=True
        )
        return batch.spread([skipped(each, each.credits(mean, count)) for each, mean, count in rows])
    predicted, flagged = batch.predicted_rewards, batch.flagged
    baseline, _ = _others_mean(np.where(flagged, predicted, batch.rewards), batch.groups, batch.usable)
    before = batch.estimated_rewards - baseline
    after = batch.estimated_rewards - predicted
    return np.where(batch.loss_mask, np.where(batch.after_flag, after[:, None], before[:, None]), 0)


def gae(
    batch: Batch, values: np.ndarray, gamma: float = 1.0, lam: float = 1.0, estimator: Estimator = "unbiased"
) -> tuple[np.ndarray, np.ndarray]:
    """PPO's advantages and value targets from your critic's `values`, all `[episodes, tokens]`.

    A token's value is that of the state from which it was sampled. Steps are the policy's tokens, and the
    whole reward comes with the last. Weight the value loss by `batch.token_weights`. To get the gate's
    baseline for each turn too, let your critic predict what to add to `batch.token_forecasts`.

    Where an episode's chance of going on falls by a factor p, the λ-return T from there becomes
    `v + (T - v) / p`, or v after an abort, where v is the gate's forecast. Each advantage is then divided by
    the chance of reaching its turn. The expected gradient is the one without aborts, for any `gamma` and
    `lam`.
    """
    if values.shape != batch.token_ids.shape:
        raise ValueError(f"values have the shape {values.shape}, and the batch {batch.token_ids.shape}")
    batch = as_seen_by(batch, estimator)
    weights, predicted = batch.token_weights, _forecasts_at_drops(batch)
    advantages, target, later = np.zeros(values.shape), np.nan_to_num(batch.rewards), batch.audit_weights
    for position in np.flatnonzero(batch.loss_mask.any(axis=0))[::-1]:
        weight, forecast, value = weights[:, position], predicted[:, position], values[:, position]
        sampled = weight > 0
        # Where the chance of going on fell after this token, what came later stands for more episodes.
        gain = later / np.where(sampled, weight, 1)
        target = np.where(sampled & (gain != 1), forecast + gain * (target - forecast), target)
        advantages[:, position] = np.where(sampled, target - value, 0)
        target = np.where(sampled, gamma * (value + lam * advantages[:, position]), target)
        later = np.where(sampled, weight, later)
    return advantages * weights, np.where(batch.loss_mask, advantages + values, 0)


def learner_weights(batch: Batch, advantages: np.ndarray) -> np.ndarray:
    """`[episodes, tokens]`: 0 for the turns that the learner may skip, or else 1 over a turn's chance.

    To [skip turns](advantages.md#a-learner-that-skips) with `gae`, multiply the policy and value terms by
    these before `micro_batches`. `grpo_advantages` includes them already. With a KL or entropy term, skip
    nothing: a small advantage would give that term a large weight.
    """
    if not batch.outcomes:
        return batch.loss_mask.astype(np.float64)
    rows = zip(batch.outcomes, batch.turn_starts, np.abs(advantages), strict=True)
    return batch.spread(
        [each.skips(np.maximum.reduceat(row, at).tolist()) if at else [] for each, at, row in rows]
    )


def _forecasts_at_drops(batch: Batch) -> np.ndarray:
    """`[episodes, tokens]`: the gate's forecast after each token's turn, where its chance fell there."""
    if not batch.outcomes:
        return np.broadcast_to(np.nan_to_num(batch.predicted_rewards)[:, None], batch.loss_mask.shape)
    return batch.spread([each.forecasts[1:] or [each.predicted_reward or 0.0] for each in batch.outcomes])


def as_seen_by(batch: Batch, estimator: Estimator) -> Batch:
    """The biased estimators forget the flags, and mask the aborted episodes or give them no reward."""
    if estimator not in get_args(Estimator):
        raise ValueError(f"the estimator must be unbiased, drop or zero, not {estimator!r}")
    if estimator == "unbiased":
        if batch.unaudited:
            raise ValueError(NO_AUDITS)
        return batch
    aborted = np.array([reason == StopReason.ABORTED for reason in batch.stop_reasons], dtype=bool)
    loss_mask = batch.loss_mask & ~aborted[:, None] if estimator == "drop" else batch.loss_mask
    return replace(
        batch,
        loss_mask=loss_mask,
        after_flag=np.zeros_like(loss_mask),
        rewards=np.where(aborted & (estimator == "zero"), 0, batch.rewards),
        predicted_rewards=np.full(len(batch), np.nan),
        audit_weights=loss_mask.any(axis=1).astype(np.float64),
        unaudited=False,
        outcomes=(),
        turn_starts=(),
    )


def _others_mean(values: np.ndarray, groups: np.ndarray, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also their count. An episode alone in its group gets the mean of the rest of the batch, or else 0."""
    group, values = np.unique(groups, return_inverse=True)[1], np.where(usable, values, 0)
    total, count = np.bincount(group, values)[group] - values, np.bincount(group, usable)[group] - usable
    rest = (values.sum() - values) / np.maximum(1, usable.sum() - usable)
    return np.where(count > 0, total / np.maximum(1, count), rest), count
