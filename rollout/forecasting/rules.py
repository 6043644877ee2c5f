"""Applies the real online gate, and each simple rule, to a run whose episodes all ran to their end.

Each rule gives a `Tally`. As in `gating.payoff`, every token is assumed to add equal and independent noise to
the gradient, so a turn's variance is its tokens times the square of its advantage.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Self

import numpy as np

from ..gating import Gate, GateBatch, Outcome, advantages
from ..gating.budget import Allowance
from ..gating.examples import Example
from .steps import Step, episodes_in, groups_in

Limit = Literal["token_cap", "error_count"]


class Tally(NamedTuple):
    """What a rule made of each episode of a run. All the arrays are `[episodes]`."""

    tokens: np.ndarray
    learner_tokens: np.ndarray
    variance: np.ndarray
    success: np.ndarray
    stopped: np.ndarray

    def first(self, episodes: int) -> Self:
        return self._make(column[:episodes] for column in self)


class Replayed(NamedTuple):
    """Both lists have an outcome for each episode of a run."""

    outcomes: list[Outcome]
    without_aborts: list[Outcome]
    """The outcomes under the same forecasts, had every episode been let run to its end."""


def replay_gate(gate: Gate, steps: Iterable[Step]) -> Replayed:
    """Run each step through the gate as one batch, as a trainer does."""
    replayed = Replayed(outcomes=[], without_aborts=[])
    for step in steps:
        episodes = []
        for visit, group in zip(gate.take_visits(len(step)), step, strict=True):
            episodes += [_Episode(example, visit, sample) for sample, example in enumerate(group)]
        batch = gate.open_batch(len(episodes))
        examples = _run_side_by_side(batch, episodes)

        # The logs know how the aborted episodes would have gone on. A copy of the batch that may abort
        # nothing forecasts those turns, and the gate never hears of it.
        lenient = replace(batch, allowance=Allowance(batch.audit_probability, most_aborts=0))
        for episode, example in zip(episodes, examples, strict=True):
            whole = _run_side_by_side(lenient, [episode])[0] if example.outcome.aborted else example
            replayed.outcomes.append(example.outcome)
            replayed.without_aborts.append(whole.outcome.without_aborts())
        gate.close_batch(batch, examples)
    return replayed


class _Episode(NamedTuple):
    logged: Example
    visit: int
    sample: int


def _run_side_by_side(batch: GateBatch, episodes: Sequence[_Episode]) -> list[Example]:
    """Run a turn of each episode at a time, so that they compete for the batch's aborts as live ones do."""
    sessions = [batch.start(each.logged.outcome.task, each.visit, each.sample) for each in episodes]
    running = list(zip(sessions, episodes, strict=True))
    while running:
        running = [(session, each) for session, each in running if not session.replay_turn(each.logged)]
    return [session.example() for session in sessions]


def tally_outcomes(steps: Sequence[Step], outcomes: Sequence[Outcome]) -> Tally:
    """Count a gate's outcomes, under the advantages that a trainer would get for them."""
    rows = []
    for group in groups_in(steps):
        rows += advantages(outcomes[len(rows) : len(rows) + len(group)])
    variances = []
    learner_tokens = []
    for example, row in zip(episodes_in(steps), rows, strict=True):
        turns = list(zip(example.tokens[: len(row)], row, strict=True))
        variances.append(sum(tokens * advantage**2 for tokens, advantage in turns))
        learner_tokens.append(sum(tokens for tokens, advantage in turns if advantage))
    return Tally(
        tokens=np.array([outcome.tokens for outcome in outcomes]),
        learner_tokens=np.array(learner_tokens),
        variance=np.array(variances),
        success=np.array([bool(outcome.success) for outcome in outcomes]),
        stopped=np.array([outcome.aborted for outcome in outcomes]),
    )


def tally_plain(steps: Sequence[Step]) -> Tally:
    """Count plain RLOO, which stops nothing and trains on everything."""
    return _tally_rloo(steps, turns=[len(example.tokens) for example in episodes_in(steps)])


def tally_dynamic_sampling(steps: Sequence[Step], plain: Tally) -> Tally:
    """Count a learner that drops the groups with equal rewards, after their rollouts have been paid for."""
    groups = groups_in(steps)
    mixed = [len({example.outcome.reward for example in group}) > 1 for group in groups]
    kept = np.repeat(mixed, [len(group) for group in groups])
    return plain._replace(learner_tokens=plain.tokens * kept)


def tally_limit(steps: Sequence[Step], kind: Limit, recall: float) -> tuple[int, Tally]:
    """Return the tightest limit that keeps this share of the run's successes, and what it does.

    The limit is chosen with hindsight, and holds from the first step on. Both of those favour it.
    """
    examples = episodes_in(steps)
    counts = [_counts(example, kind) for example in examples]
    successes = [own for own, example in zip(counts, examples, strict=True) if example.outcome.success]
    highest = sorted(max(own, default=0) for own in successes)
    limit = highest[math.ceil(recall * len(highest) - 1e-9) - 1] if highest else 0
    turns = [int(np.searchsorted(own, limit, side="right")) + 1 for own in counts]
    return limit, _tally_rloo(steps, turns)


def _counts(example: Example, kind: Limit) -> list[int]:
    """Return the count after each turn but the last, after which there is nothing left to stop."""
    checkpoints = example.checkpoints[: len(example.tokens) - 1]
    if kind == "token_cap":
        return np.cumsum(example.tokens[:-1]).tolist()
    return [checkpoint.text.errors if checkpoint.text else 0 for checkpoint in checkpoints]


def _tally_rloo(steps: Sequence[Step], turns: Sequence[int]) -> Tally:
    """Count RLOO on episodes that run for so many turns. One that is cut short fails."""
    examples = episodes_in(steps)
    tokens = np.array([sum(example.tokens[:own]) for example, own in zip(examples, turns, strict=True)])
    stopped = np.array(turns) < [len(example.tokens) for example in examples]
    success = np.array([bool(example.outcome.success) for example in examples])
    rewards = np.array([example.outcome.reward for example in examples], dtype=float)
    failure_reward = rewards.min() if success.all() else np.median(rewards[~success])
    rewards = np.where(stopped, np.minimum(rewards, failure_reward), rewards)

    sizes = np.array([len(group) for group in groups_in(steps)])
    group = np.repeat(np.arange(len(sizes)), sizes)
    others = sizes[group] - 1
    # Rewards are centred on their group's first, so that equal ones give an advantage of exactly 0.
    centred = rewards - rewards[np.cumsum(sizes) - sizes][group]
    in_group = centred - (np.bincount(group, centred)[group] - centred) / np.maximum(1, others)
    # RLOO has no baseline for a lone episode, so it is given the running mean, to be fair to it.
    running_mean = (np.cumsum(rewards) - rewards) / np.maximum(1, np.arange(len(rewards)))
    advantage = np.where(others > 0, in_group, rewards - running_mean)
    return Tally(
        tokens=tokens,
        learner_tokens=tokens,
        variance=tokens * advantage**2,
        success=success & ~stopped,
        stopped=stopped,
    )
