"""Episodes as padded arrays, for any trainer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..gating.dataset import outcome_of
from ..gating.outcome import NO_AUDITS, Outcome
from ..types import Episode, Group, StopReason

LEAST_FILL = 0.6
"""A row that is shorter than this share of a micro-batch's longest goes into the next."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Episodes as NumPy arrays, from `make_batch`.

    Token arrays are `[episodes, tokens]` over the whole conversation, padded on the right. A token's entry is
    at its own position, so it goes with the logits one position earlier. Other arrays are `[episodes]`.
    """

    token_ids: np.ndarray
    """A token array of the prompt, the replies and the observations."""
    loss_mask: np.ndarray
    """A token array: true where the policy sampled. It is all false for an error or a skipped episode."""
    after_flag: np.ndarray
    """A token array: the sampled tokens that came after a flag."""
    logprobs: np.ndarray
    """A token array: the log-probabilities under the sampler, and 0 outside `loss_mask`."""
    lengths: np.ndarray
    """Each episode's tokens, without padding."""
    prompt_lengths: np.ndarray
    """Its tokens before the first reply."""
    rewards: np.ndarray
    """Its observed reward. NaN after an abort or an error."""
    predicted_rewards: np.ndarray
    """The gate's forecast of its reward at the flag. NaN without a flag."""
    audit_weights: np.ndarray
    """1 without a flag, 1 / its chance for an audit, and 0 for an abort or an error."""
    groups: np.ndarray
    """The number of its group."""
    stop_reasons: tuple[StopReason, ...]
    """Why it ended."""
    policy_versions: np.ndarray
    """The version of the weights that ran it."""
    unaudited: bool = False
    """Whether an episode was aborted with no chance of an audit. Nothing can correct for that."""
    outcomes: tuple[Outcome, ...] = ()
    """Each episode's [`Outcome`](gate.md#outcome). Empty if the arrays above already say all that they would.
    """
    turn_starts: tuple[Sequence[int], ...] = ()
    """For each of the `outcomes`, the positions where its replies begin."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def usable(self) -> np.ndarray:
        """False for errors, which give no gradient and stay out of every baseline."""
        skipped = [outcome.aborted and not outcome.turns for outcome in self.outcomes]
        return self.loss_mask.any(axis=1) | np.array(skipped or False)

    @property
    def flagged(self) -> np.ndarray:
        """Whether each episode was flagged."""
        return ~np.isnan(self.predicted_rewards)

    @property
    def token_weights(self) -> np.ndarray:
        """A token array to multiply a KL, entropy or value term by. Advantages include it already."""
        if self.outcomes and not self.unaudited:
            return self.spread([outcome.turn_weights for outcome in self.outcomes])
        return np.where(self.after_flag, self.audit_weights[:, None], self.loss_mask).astype(np.float64)

    @property
    def token_forecasts(self) -> np.ndarray:
        """A token array: the gate's forecast of the reward before each token's turn, or 0."""
        return self.spread([each.forecasts if each.variances else () for each in self.outcomes])

    def spread(self, by_turn: Sequence[Sequence[float]]) -> np.ndarray:
        """From a number for each turn of each of the `outcomes`, to `[episodes, tokens]`.

        The last of an episode's numbers serves any later turn too.
        """
        values = np.zeros(self.loss_mask.shape)
        for row, starts, numbers in zip(values, self.turn_starts, by_turn, strict=False):
            for start, number in zip(starts, numbers, strict=False):
                row[start:] = number
        return np.where(self.loss_mask, values, 0)

    def current_outcomes(self) -> list[Outcome]:
        """The `outcomes` with this batch's `rewards`, which a trainer may have changed."""
        pairs = zip(self.outcomes, self.rewards.tolist(), strict=False)
        return [
            o if o.reward is None or o.reward == reward else replace(o, reward=reward) for o, reward in pairs
        ]

    def with_bonus(self, bonuses: np.ndarray, expected: float) -> Self:
        """Add to each reward that is known, and add what is `expected` of that to each forecast."""
        outcomes = (replace(o, forecasts=[v + expected for v in o.forecasts]) for o in self.outcomes)
        outcomes = (
            o if o.predicted_reward is None else replace(o, predicted_reward=o.predicted_reward + expected)
            for o in outcomes
        )
        rewards, predicted = self.rewards + bonuses, self.predicted_rewards + expected
        return replace(self, rewards=rewards, predicted_rewards=predicted, outcomes=tuple(outcomes))

    @property
    def estimated_rewards(self) -> np.ndarray:
        """The corrected rewards, whose mean estimates the mean reward without aborts. NaN for errors."""
        if self.unaudited:
            raise ValueError(NO_AUDITS)
        if self.outcomes:
            corrected = np.array([each.corrected_reward for each in self.current_outcomes()], np.float64)
            return np.where(self.usable, corrected, np.nan)
        predicted, known = np.nan_to_num(self.predicted_rewards), np.nan_to_num(self.rewards)
        return np.where(self.usable, predicted + self.audit_weights * (known - predicted), np.nan)


def make_batch(members: Iterable[Group | Episode], pad_token: int = 0) -> Batch:
    """Pad groups or episodes into a `Batch`, with a row for each episode, in order.

    Episodes that share a `visit`, the number of their group, are one group.
    """
    episodes = [
        one for member in members for one in (member.episodes if isinstance(member, Group) else [member])
    ]
    shape = len(episodes), max((len(episode.token_ids) for episode in episodes), default=0)
    token_ids, logprobs = np.full(shape, pad_token, dtype=np.int64), np.zeros(shape, dtype=np.float32)
    loss_mask, after_flag = np.zeros((2, *shape), dtype=bool)
    for row, episode in enumerate(episodes):
        token_ids[row, : len(episode.token_ids)] = episode.token_ids
        if episode.stop_reason not in (StopReason.ERROR, StopReason.CANCELLED):
            for index, turn in enumerate(episode.steps):
                span = row, slice(turn.start, turn.start + turn.tokens)
                loss_mask[span], logprobs[span] = True, turn.logprobs
                after_flag[span] = episode.flag_round is not None and index >= episode.flag_round
    np.nan_to_num(logprobs, copy=False, posinf=0, neginf=0)  # one would spoil a whole step's gradient
    by_turn = episodes if any(e.chances or e.skip_below or e.flag_round == 0 for e in episodes) else []
    return Batch(
        token_ids,
        loss_mask,
        after_flag,
        logprobs,
        lengths=np.array([len(e.token_ids) for e in episodes], dtype=np.int64),
        prompt_lengths=np.array(
            [e.steps[0].start if e.steps else len(e.token_ids) for e in episodes], np.int64
        ),
        rewards=np.array([e.reward for e in episodes], dtype=np.float64),
        predicted_rewards=np.array([e.predicted_reward for e in episodes], dtype=np.float64),
        audit_weights=np.array([e.audit_weight for e in episodes], dtype=np.float64),
        groups=np.array([e.spec.visit for e in episodes], dtype=np.int64),
        stop_reasons=tuple(e.stop_reason for e in episodes),
        policy_versions=np.array([e.policy_version for e in episodes], dtype=np.int64),
        unaudited=any(e.audit_probability == 0 for e in episodes),
        outcomes=tuple(map(outcome_of, by_turn)),
        turn_starts=tuple([turn.start for turn in episode.steps] for episode in by_turn),
    )


def micro_batches(needed: np.ndarray, tokens: int = 2048) -> list[tuple[np.ndarray, slice]]:
    """Split a batch into `(rows, columns)` indices that cover every nonzero entry of `needed`.

    Pass the advantages as `needed`, and the learner reads none of the zeros that end a row. Each micro-batch
    holds rows of similar length, with about `tokens` tokens in all.
    """
    ends = ((needed != 0) * np.arange(1, needed.shape[1] + 1)).max(axis=1, initial=0)
    waiting, parts = np.argsort(-ends, kind="stable")[: np.count_nonzero(ends)], []
    while len(waiting):
        end = int(ends[waiting[0]])
        count = max(1, min(tokens // end, np.count_nonzero(ends[waiting] >= end * LEAST_FILL)))
        parts.append((waiting[:count], slice(end)))
        waiting = waiting[count:]
    return parts


def completion(batch: Batch, row: int, filler: int) -> tuple[list[int], list[int], list[int], list[float]]:
    """A row's prompt, and the ids, mask and log-probabilities of the rest.

    Trainers crash on an empty row, so one without replies becomes two `filler` tokens, masked out.
    """
    if not batch.loss_mask[row].any():
        return [filler], [filler], [0], [0.0]
    ids, rest = batch.token_ids[row], slice(batch.prompt_lengths[row], batch.lengths[row])
    mask = batch.loss_mask[row, rest].astype(int)
    return ids[: rest.start].tolist(), ids[rest].tolist(), mask.tolist(), batch.logprobs[row, rest].tolist()


def completion_places(batch: Batch, width: int) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Indices of the policy's tokens: in the batch, and in `[episodes, width]` arrays without prompts."""
    rows, columns = batch.loss_mask.nonzero()
    shifted = columns - batch.prompt_lengths[rows]
    assert not len(rows) or shifted.max() < width
    return (rows, columns), (rows, shifted)


def without_prompts(batch: Batch, values: np.ndarray, width: int) -> np.ndarray:
    """`[episodes, tokens]` to `[episodes, width]`; 0 outside the loss mask."""
    source, target = completion_places(batch, width)
    shifted = np.zeros((len(batch), width), dtype=np.float32)
    shifted[target] = values[source]
    return shifted
