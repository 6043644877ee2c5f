"""Simulates passes over a fixed pool of tasks, with the lengths and errors of real logs, but no text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from doomcut.rollout.forecasting.simulation import beta_prior
from doomcut.rollout.gating.examples import Example

GROUP_SIZE = 8


class Episode(NamedTuple):
    success: bool
    tokens: list[int]
    errors: list[bool]
    """Both lists have an entry for each turn."""


class Group(NamedTuple):
    task: str
    chance: float
    """The task's true chance of success."""
    episodes: list[Episode]


def simulate_passes(examples: Sequence[Example], *, tasks: int, passes: int, seed: int) -> list[list[Group]]:
    """Return each pass as its groups, one for each task, in a shuffled order.

    Each task imitates a logged one, and draws its chance of success from that task's posterior. An episode
    draws its outcome from that chance. It takes the turns of any real episode that ended so, with their
    lengths scaled from that episode's task to its own.
    """
    rng = np.random.default_rng(seed)
    by_task: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        by_task[example.outcome.task].append(example)
    donors = {won: [each for each in examples if each.outcome.success == won] for won in (False, True)}
    if not all(donors.values()):
        raise ValueError("the logs need both successes and failures")
    successes = {name: sum(bool(each.outcome.success) for each in own) for name, own in by_task.items()}
    turn_lengths = {name: _mean_turn_length(own) for name, own in by_task.items()}
    alpha, beta = beta_prior(
        successes=np.array(list(successes.values())),
        episodes=np.array([len(own) for own in by_task.values()]),
    )
    models = np.resize(rng.permutation(list(by_task)), tasks).tolist()
    chances = [
        rng.beta(alpha + successes[name], beta + len(by_task[name]) - successes[name]) for name in models
    ]

    def episode(task: int) -> Episode:
        success = bool(rng.random() < chances[task])
        donor = donors[success][rng.integers(len(donors[success]))]
        scale = turn_lengths[models[task]] / turn_lengths[donor.outcome.task]
        errors_so_far = [each.text.errors if each.text else 0 for each in donor.checkpoints]
        return Episode(
            success=success,
            tokens=[max(1, round(scale * tokens)) for tokens in donor.tokens],
            errors=(np.diff(errors_so_far, prepend=0) > 0).tolist(),
        )

    def group(task: int) -> Group:
        return Group(f"task {task}", chances[task], [episode(task) for _ in range(GROUP_SIZE)])

    return [[group(task) for task in rng.permutation(tasks).tolist()] for _ in range(passes)]


def _mean_turn_length(examples: Sequence[Example]) -> float:
    return max(1.0, float(np.mean([tokens for each in examples for tokens in each.tokens])))
