"""Remembers how each task's earlier episodes ended, so that a scorer can tell hard tasks from easy ones."""

import hashlib
import json
import math
from collections.abc import Iterable
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator
from scipy.special import logit

MOST_TASKS = 100_000
RECENT_GROUPS = 3
FADE = 0.7
"""A task's older totals shrink by this factor whenever a group joins them, since the policy changes."""

HISTORY_FEATURES = ("task_success", "task_turns_left", "task_tokens_left")


class Past(NamedTuple):
    """Totals over some episodes of one task."""

    episodes: float = 0.0
    successes: float = 0.0
    finished: float = 0.0
    """The episodes that ran to their end. Only these count in `tokens` and `turns`."""
    tokens: float = 0.0
    turns: float = 0.0
    rewarded: float = 0.0
    """The episodes that count in `reward` and `squared_reward`. Only an online gate keeps these three."""
    reward: float = 0.0
    squared_reward: float = 0.0


class TypicalEpisode(NamedTuple):
    """Means over all tasks, which stand in for a task that has little history."""

    success: float
    tokens: float
    turns: float


class _Task(NamedTuple):
    recent: dict[int, Past]
    """The totals of the latest groups, by group number, in the order in which they came."""
    older: Past = Past()
    last_older_group: float = -math.inf


class History:
    """Holds, for each task, the totals of its latest groups and of all older ones. Groups rise in number."""

    def __init__(self, tasks: dict[str, _Task] | None = None) -> None:
        self._tasks = tasks or {}

    def add(self, task: str, group: int, past: Past) -> None:
        key = task_key(task)
        # Taking the task out and putting it back keeps the dict in the order of last use.
        recent, older, last_older_group = self._tasks.pop(key, _Task({}))
        recent = recent | {group: _sum([recent.get(group, Past()), past])}
        if len(recent) > RECENT_GROUPS:
            oldest = next(iter(recent))  # and not the lowest, in case the caller's numbers have started again
            last_older_group = max(last_older_group, oldest)
            faded = Past._make(FADE * total for total in older)
            older = _sum([faded, recent.pop(oldest)])
        self._tasks[key] = _Task(recent, older, last_older_group)
        if len(self._tasks) > MOST_TASKS:
            del self._tasks[next(iter(self._tasks))]

    def of(self, task: str, before: int | None = None) -> Past:
        """Return the task's totals, without any total that holds the group `before` or a later one.

        A forecast that had read the episode's own group would bias the gradient.
        """
        known = self._tasks.get(task_key(task), _Task({}))
        limit = math.inf if before is None else before
        totals = [past for group, past in known.recent.items() if group < limit]
        if known.last_older_group < limit:
            totals.append(known.older)
        return _sum(totals)

    def has_later_group(self, task: str, group: int) -> bool:
        known = self._tasks.get(task_key(task), _Task({}))
        return max([known.last_older_group, *known.recent]) > group

    def only(self, tasks: Iterable[str]) -> "History":
        return History({key: self._tasks[key] for key in map(task_key, tasks) if key in self._tasks})

    def copy(self) -> "History":
        return History(dict(self._tasks))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self._tasks == other._tasks

    def dumps(self) -> str:
        """Return one string, since an indented JSON file would give each number a line."""
        return json.dumps(self._tasks)

    @classmethod
    def loads(cls, stored: "str | Self") -> Self:
        if isinstance(stored, cls):
            return stored
        tasks = {}
        for key, (recent, older, last_older_group) in json.loads(str(stored)).items():
            by_group = {int(group): Past(*totals) for group, totals in recent.items()}
            tasks[key] = _Task(by_group, Past(*older), last_older_group)
        return cls(tasks)


StoredHistory = Annotated[History, PlainValidator(History.loads), PlainSerializer(History.dumps)]


def history_features(
    past: Past | np.ndarray, typical: TypicalEpisode, turn: int | np.ndarray, tokens: int | np.ndarray
) -> dict[str, np.ndarray]:
    """Return the `HISTORY_FEATURES` for one `Past`, or for its fields as `[fields, rows]`."""
    episodes, successes, finished, total_tokens, total_turns = past[:5]
    # The typical episode counts as one more episode for the success rate, and as half of one for the length.
    usual_tokens = (total_tokens + typical.tokens / 2) / (finished + 0.5)
    usual_turns = (total_turns + typical.turns / 2) / (finished + 0.5)
    return {
        "task_success": logit((successes + typical.success) / (episodes + 1)),
        "task_turns_left": np.log(np.maximum(1, usual_turns - turn)),
        "task_tokens_left": np.log1p(np.maximum(usual_tokens / 10, usual_tokens - tokens)),
    }


def _sum(pasts: list[Past]) -> Past:
    return Past(*map(sum, zip(*pasts, strict=True)))


def task_key(task: str) -> str:
    """Tasks are kept by a hash, since a task's name may be a whole prompt."""
    return hashlib.blake2b(task.encode(errors="replace"), digest_size=6).hexdigest()
