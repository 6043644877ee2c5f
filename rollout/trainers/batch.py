"""Episodes as padded arrays, for any trainer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..gating.outcome import Outcome, pool_rewards
from ..gating.scale import Scale, step_scale
from ..types import Episode, Group, StopReason

LEAST_FILL = 0.6
"""A row that is shorter than this share of a micro-batch's longest goes into the next."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Episodes as NumPy arrays, from `make_batch`.

    Token arrays are `[episodes, tokens]` over the whole conversation, padded on the right. A token's entry is
    at its own position, so it goes with the logits one position earlier. Other arrays are `[episodes]`. To
    train on rewards of your own, use `dataclasses.replace(batch, rewards=...)`.
    """

    token_ids: np.ndarray
    """A token array of the prompt, the replies and the observations."""
    loss_mask: np.ndarray
    """A token array: true where the policy sampled. It is all false for an error."""
    logprobs: np.ndarray
    """A token array: the log-probabilities under the sampler, and 0 outside `loss_mask`."""
    lengths: np.ndarray
    """Each episode's tokens, without padding."""
    prompt_lengths: np.ndarray
    """Its tokens before the first reply."""
    rewards: np.ndarray
    """Its observed reward. NaN after an abort or an error."""
    groups: np.ndarray
    """The number of its group."""
    stop_reasons: tuple[StopReason, ...]
    """Why it ended."""
    policy_versions: np.ndarray
    """The version of the weights that ran it."""
    outcomes: tuple[Outcome, ...]
    """Its [`Outcome`](gate.md#outcome)."""
    turn_starts: tuple[Sequence[int], ...]
    """The positions where its replies begin."""
    earlier_scale: Scale | None = None
    """The `scale`, if there were earlier batches to estimate it from."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def predicted_rewards(self) -> np.ndarray:
        """The gate's forecast of each episode's reward at the flag. NaN without a flag."""
        return np.array([outcome.predicted_reward for outcome in self.outcomes], np.float64)

    @property
    def audit_weights(self) -> np.ndarray:
        """1 without a flag, 1 / its chance for an audit, and 0 for an abort or an error."""
        return np.array([outcome.weight for outcome in self.outcomes], np.float64)

    @property
    def flagged(self) -> np.ndarray:
        """Whether each episode was flagged."""
        return np.array([outcome.flag_turn is not None for outcome in self.outcomes], bool)

    @property
    def usable(self) -> np.ndarray:
        """False for errors, which give no gradient and stay out of every baseline."""
        # Earlier releases stored episodes that were aborted before their first turn.
        skipped = np.array([outcome.aborted and not outcome.turns for outcome in self.outcomes], bool)
        return self.loss_mask.any(axis=1) | skipped

    @property
    def unaudited(self) -> bool:
        """Whether an episode was aborted with no chance of an audit. Nothing can correct for that."""
        return any(outcome.audit_probability == 0 for outcome in self.outcomes)

    @property
    def estimated_rewards(self) -> np.ndarray:
        """Rewards to log, whose mean estimates the mean reward without the gate. NaN for errors."""
        return np.where(self.usable, pool_rewards(self.current_outcomes()), np.nan)

    @property
    def after_flag(self) -> np.ndarray:
        """A token array: the sampled tokens that came after a flag."""
        by_turn = [[] if each.flag_turn is None else [0] * each.flag_turn + [1] for each in self.outcomes]
        return spread(by_turn, self.turn_starts, self.loss_mask) > 0

    @property
    def token_weights(self) -> np.ndarray:
        """A token array to multiply a KL, entropy or value term by. Advantages include it already."""
        return spread([outcome.turn_weights for outcome in self.outcomes], self.turn_starts, self.loss_mask)

    @property
    def token_forecasts(self) -> np.ndarray:
        """A token array: the gate's forecast of the reward before each token's turn, or 0."""
        # Only a gate with `baseline="turn"` forecasts every turn, and only then are there variances.
        by_turn = [outcome.forecasts if outcome.variances else () for outcome in self.outcomes]
        return spread(by_turn, self.turn_starts, self.loss_mask)

    @property
    def scale(self) -> Scale:
        """[What to divide your loss by](advantages.md#keeping-your-scale). A run's first is its own.

        It needs a batch that was made of a `TrainingCollector`'s groups, and not of bare episodes.
        """
        if self.earlier_scale is None and StopReason.ABORTED in self.stop_reasons:
            raise ValueError(
                "this batch has aborts, so to divide by its own figures would bias the gradient. Give "
                "make_batch the groups of a TrainingCollector, which hold the figures of earlier batches"
            )
        outcomes = self.current_outcomes()
        rows_by_group = [np.flatnonzero(self.groups == group) for group in np.unique(self.groups)]
        return step_scale(self.earlier_scale, ([outcomes[row] for row in rows] for rows in rows_by_group))

    def current_outcomes(self) -> list[Outcome]:
        """Return the `outcomes` with this batch's `rewards`, which a trainer may have changed."""
        outcomes = []
        for outcome, reward in zip(self.outcomes, self.rewards.tolist(), strict=True):
            changed = outcome.reward is not None and outcome.reward != reward
            outcomes.append(replace(outcome, reward=reward) if changed else outcome)
        return outcomes


def make_batch(members: Iterable[Group | Episode], pad_token: int = 0) -> Batch:
    """Pad groups or episodes into a `Batch`, with a row for each episode, in order.

    Episodes that share a `visit`, the number of their group, are one group.
    """
    episodes: list[Episode] = []
    scales: list[Scale | None] = []
    for member in members:
        episodes += member.episodes if isinstance(member, Group) else [member]
        scales.append(member.scale if isinstance(member, Group) else None)
    lengths = np.array([len(episode.token_ids) for episode in episodes], np.int64)
    shape = (len(episodes), lengths.max(initial=0))
    token_ids = np.full(shape, pad_token, np.int64)
    loss_mask = np.zeros(shape, bool)
    logprobs = np.zeros(shape, np.float32)
    prompt_lengths = lengths.copy()
    for row, episode in enumerate(episodes):
        token_ids[row, : lengths[row]] = episode.token_ids
        if episode.steps:
            prompt_lengths[row] = episode.steps[0].start
        if episode.stop_reason in (StopReason.ERROR, StopReason.CANCELLED):
            continue
        for turn in episode.steps:
            reply = slice(turn.start, turn.start + turn.tokens)
            loss_mask[row, reply] = True
            logprobs[row, reply] = turn.logprobs
    # A single one that is not finite would spoil a whole step's gradient.
    np.nan_to_num(logprobs, copy=False, posinf=0, neginf=0)
    return Batch(
        token_ids=token_ids,
        loss_mask=loss_mask,
        logprobs=logprobs,
        lengths=lengths,
        prompt_lengths=prompt_lengths,
        rewards=np.array([episode.reward for episode in episodes], np.float64),
        groups=np.array([episode.spec.visit for episode in episodes], np.int64),
        stop_reasons=tuple(episode.stop_reason for episode in episodes),
        policy_versions=np.array([episode.policy_version for episode in episodes], np.int64),
        outcomes=tuple(episode.outcome for episode in episodes),
        turn_starts=tuple([turn.start for turn in episode.steps] for episode in episodes),
        earlier_scale=scales[0] if scales else None,  # a later group's may have counted the earlier groups
    )


def spread(
    by_turn: Sequence[Sequence[float]], turn_starts: Sequence[Sequence[int]], mask: np.ndarray
) -> np.ndarray:
    """Give each token the number of its turn, as `[episodes, tokens]`.

    `turn_starts` holds the positions where each episode's replies begin. The result is 0 where `mask` is,
    which is at the tokens that the policy did not sample. An episode's last number serves its later turns.
    """
    values = np.zeros(mask.shape)
    for row, starts, numbers in zip(values, turn_starts, by_turn, strict=True):
        for start, number in zip(starts, numbers, strict=False):
            row[start:] = number
    return np.where(mask, values, 0)


def micro_batches(needed: np.ndarray, tokens: int = 2048) -> list[tuple[np.ndarray, slice]]:
    """Split a batch into `(rows, columns)` indices that cover every nonzero entry of `needed`.

    Pass the advantages as `needed`, and the learner reads none of the zeros that end a row. Each micro-batch
    holds rows of similar length, with about `tokens` tokens in all.
    """
    lengths = np.where(needed != 0, np.arange(1, needed.shape[1] + 1), 0).max(axis=1, initial=0)
    longest_first = np.argsort(-lengths, kind="stable")
    waiting = longest_first[: np.count_nonzero(lengths)]
    parts = []
    while len(waiting):
        width = int(lengths[waiting[0]])
        similar = np.count_nonzero(lengths[waiting] >= width * LEAST_FILL)
        count = max(1, min(tokens // width, similar))
        parts.append((waiting[:count], slice(width)))
        waiting = waiting[count:]
    return parts


def completion(batch: Batch, row: int, filler: int) -> tuple[list[int], list[int], list[int], list[float]]:
    """Return a row's prompt, and the ids, mask and log-probabilities of the rest.

    Trainers crash on an empty row, so one without replies becomes two `filler` tokens, masked out.
    """
    if not batch.loss_mask[row].any():
        return [filler], [filler], [0], [0.0]
    rest = slice(batch.prompt_lengths[row], batch.lengths[row])
    return (
        batch.token_ids[row, : rest.start].tolist(),
        batch.token_ids[row, rest].tolist(),
        batch.loss_mask[row, rest].astype(int).tolist(),
        batch.logprobs[row, rest].tolist(),
    )


def completion_places(batch: Batch, width: int) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Return the indices of the policy's tokens in the batch, and in `[episodes, width]` without prompts."""
    rows, columns = batch.loss_mask.nonzero()
    shifted = columns - batch.prompt_lengths[rows]
    assert not len(rows) or shifted.max() < width
    return (rows, columns), (rows, shifted)


def without_prompts(batch: Batch, values: np.ndarray, width: int) -> np.ndarray:
    """Shift a token array left past each prompt, into `[episodes, width]`. It is 0 outside the loss mask."""
    source, target = completion_places(batch, width)
    shifted = np.zeros((len(batch), width), dtype=np.float32)
    shifted[target] = values[source]
    return shifted
