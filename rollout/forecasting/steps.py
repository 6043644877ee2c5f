"""Lays logged episodes out as the steps of a training run."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..gating.examples import Example

Group = list[Example]
"""The rollouts of one task that are compared with each other."""
Step = list[Group]

STEP_EPISODES = 64
"""Logs without steps are dealt into steps of about this many episodes."""
LARGEST_GROUP = 16
"""In logs that name neither steps nor groups, a task with more rollouts than this has several groups."""


def logged_steps(examples: Sequence[Example], steps: Sequence[int]) -> list[Step]:
    """Sort the examples by their `steps`. Within a step, a task's rollouts are a group, unless they say."""
    by_step: dict[int, list[Example]] = {}
    for example, step in zip(examples, steps, strict=True):
        by_step.setdefault(step, []).append(example)
    return [_groups_of(by_step[step]) for step in sorted(by_step)]


def dealt_steps(examples: Sequence[Example], rng: np.random.Generator) -> list[Step]:
    """Deal the groups into steps in a random order, as a trainer that shuffles its tasks would."""
    groups = []
    for group in _groups_of(examples):
        parts = 1 if group[0].group is not None else -(-len(group) // LARGEST_GROUP)
        groups += [group[part::parts] for part in range(parts)]
    return filled_steps([groups[index] for index in rng.permutation(len(groups))], STEP_EPISODES)


def filled_steps(groups: Iterable[Group], step_episodes: int) -> list[Step]:
    """Begin a new step whenever the last one holds so many episodes."""
    steps: list[Step] = []
    held = step_episodes
    for group in groups:
        if held >= step_episodes:
            steps.append([])
            held = 0
        steps[-1].append(group)
        held += len(group)
    return steps


def groups_in(steps: Iterable[Step]) -> list[Group]:
    return [group for step in steps for group in step]


def episodes_in(steps: Iterable[Step]) -> list[Example]:
    return [example for step in steps for group in step for example in group]


def revisit_share(steps: Sequence[Step]) -> float:
    """Return the share of the last quarter's groups whose task had been run in an earlier step."""
    known: set[str] = set()
    revisits = []
    for step in steps:
        tasks = [group[0].outcome.task for group in step]
        revisits += [task in known for task in tasks]
        known.update(tasks)
    return float(np.mean(revisits[len(revisits) * 3 // 4 :]))


def _groups_of(examples: Iterable[Example]) -> list[Group]:
    groups: dict[tuple[str, int | None], Group] = {}
    for example in examples:
        groups.setdefault((example.outcome.task, example.group), []).append(example)
    return list(groups.values())
