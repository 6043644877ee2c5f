"""How each task has gone in earlier groups of episodes."""

import hashlib
import json
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator
from scipy.special import logit

MOST_TASKS = 100_000
RECENT_GROUPS = 3
FADE = 0.7
"""What is left of a task's older groups each time that another joins them, since the policy changes."""


class Past(NamedTuple):
    """Totals over some episodes of a task."""

    episodes: float = 0.0
    successes: float = 0.0
    finished: float = 0.0
    """Those that ran to their end, of which alone the length is known."""
    tokens: float = 0.0
    turns: float = 0.0


class History:
    """For each task, the totals of its latest groups, and of all older ones together.

    A group is a number. An episode is never shown its own, nor the two beside it: where the number is
    that of a gate's batch, a group of rollouts may lie across two.
    """

    def __init__(self) -> None:
        self._tasks: dict[str, dict[int | None, Past]] = {}

    def add(self, task: str, group: int | None, past: Past) -> None:
        key = _key(task)
        groups = self._tasks[key] = self._tasks.pop(key, {})
        groups[group] = _sum(groups.get(group, Past()), past)
        if len(recent := [number for number in groups if number is not None]) > RECENT_GROUPS:
            faded = Past(*(FADE * total for total in groups.get(None, Past())))
            groups[None] = _sum(faded, groups.pop(recent[0]))
        if len(self._tasks) > MOST_TASKS:
            del self._tasks[next(iter(self._tasks))]

    def of(self, task: str, group: int | None = None) -> Past:
        groups = self._tasks.get(_key(task), {}).items()
        return _sum(*(past for at, past in groups if at is None or group is None or abs(at - group) > 1))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self._tasks == other._tasks

    def dumps(self) -> str:
        """One string, since an indented file would give each number a line."""
        return json.dumps({key: list(groups.items()) for key, groups in self._tasks.items()})

    @classmethod
    def loads(cls, stored: "str | Self") -> Self:
        if isinstance(stored, cls):
            return stored
        history = cls()
        for key, groups in json.loads(str(stored)).items():
            history._tasks[key] = {group: Past(*totals) for group, totals in groups}
        return history


StoredHistory = Annotated[History, PlainValidator(History.loads), PlainSerializer(History.dumps)]

HISTORY_FEATURES = ("task_success", "task_turns_left", "task_tokens_left")


def history_features(
    past: np.ndarray, typical: tuple[float, float, float], turns: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    """`[rows, 5]` totals to `[rows, 3]`. A task with little past is drawn towards the `typical` episode.

    That has a chance of success, tokens and turns.
    """
    episodes, successes, finished, all_tokens, all_turns = past.T
    usual_tokens = (all_tokens + typical[1] / 2) / (finished + 0.5)
    usual_turns = (all_turns + typical[2] / 2) / (finished + 0.5)
    return np.column_stack(
        [
            logit((successes + typical[0]) / (episodes + 1)),
            np.log(np.maximum(1, usual_turns - turns)),
            np.log1p(np.maximum(usual_tokens / 10, usual_tokens - tokens)),
        ]
    )


def _sum(*pasts: Past) -> Past:
    return Past(*map(sum, zip(*pasts, strict=True)))


def _key(task: str) -> str:
    """A task's name may be a whole prompt."""
    return hashlib.blake2b(task.encode(errors="replace"), digest_size=6).hexdigest()
