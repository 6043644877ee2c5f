"""Works out from a source what job it comes from, and so which question `evaluate` should answer."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...calibration import ScoreTable
from ...calibration.types import Promise
from ...rollout.transcripts import LoggedEpisode
from ..report.answers.question import Spread

GROUPS_IN_A_STEP = 8
"""A proxy records groups and no steps, so this many groups in a row are taken for one."""


class Steps(NamedTuple):
    numbers: list[int] | None
    """Each episode's training step, if the logs are from training."""
    reason: str


def steps_of(logs: Sequence[LoggedEpisode], is_proxy: bool) -> Steps:
    """Find the training steps of the episodes, or say why they seem not to come from training."""
    numbers = [log.step for log in logs if log.step is not None]
    if is_proxy and all(log.group for log in logs):
        groups: dict[tuple[str, str | None], int] = {}
        order = [groups.setdefault((log.task, log.group), len(groups)) for log in logs]
        if len(groups) < len(logs):
            steps = [group // GROUPS_IN_A_STEP for group in order]
            return Steps(steps, f"the proxy recorded {len(groups):,} groups of rollouts")
    if not numbers:
        return Steps(None, "the logs name no training step")
    if len(numbers) < len(logs):
        return Steps(None, f"only {len(numbers):,} of the {len(logs):,} episodes name a training step")
    if len(set(numbers)) == 1:
        return Steps(None, "the logs are all of one step")
    # Some harnesses record as `step` how many turns the episode took, counted from 0 or from 1.
    turns = [sum(message["role"] == "assistant" for message in log.messages) for log in logs]
    offsets = Counter(number - count for number, count in zip(numbers, turns, strict=True))
    if max(offsets.values()) >= 0.9 * len(logs):
        return Steps(None, "the logs' step is a count of turns")
    return Steps(numbers, f"the logs name {len(set(numbers)):,} training steps")


def promise_of(tasks: np.ndarray, groups: np.ndarray) -> tuple[Promise, str]:
    """Take the job to repeat its tasks if most episodes are of a task that has other groups. Say why."""
    _, task = np.unique(tasks.astype(str), return_inverse=True)
    _, first = np.unique(groups, return_index=True)
    visits = np.bincount(task[first])
    if np.mean(visits[task] > 1) >= 0.5:
        return "pool", f"a task comes up {visits.mean():.1f} times"
    return "new_tasks", "no task comes up again" if visits.max() == 1 else "few tasks come up again"


def spread_of(table: ScoreTable) -> Spread:
    """Estimate the variance of the success rate, with each set of related tasks as one independent sample."""
    _, unit = np.unique(table.unit.astype(str), return_inverse=True)
    _, task = np.unique(table.task.astype(str), return_inverse=True)
    units = unit.max() + 1
    tasks = task.max() + 1
    deviations = np.bincount(unit, table.success - table.success.mean())
    rates = np.bincount(task, table.success) / np.bincount(task)
    return Spread(
        variance=(deviations**2).sum() / len(table) ** 2 * units / max(1, units - 1),
        within_task=((table.success - rates[task]) ** 2).sum() / max(1, len(table) - tasks),
        rollouts=len(table) / tasks,
    )
