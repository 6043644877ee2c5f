"""## A task's history

`combined` can learn each task's success rate, and the turns and tokens that it usually takes. It does so in
an online gate, and under [the promise `pool`](calibration.md#promises). An episode's own group is never part
of the history that scores it.

- A frozen gate knows only the episodes that its scorer was fitted on. It scores an unknown task as a typical
  one.
- An online gate remembers up to 100,000 tasks, and older groups fade. An aborted episode counts by its
  forecast.
- An online gate tells groups apart by the `visit` that you pass to `Gate.start`. Without it, the gate leaves
  out the last 512 to 1,024 episodes, or more if more run at once. So pass `visit` if a group's episodes start
  further apart than that, or to have the history sooner.

The wording models can still learn from a member of the group that ended before a refit. The advantages allow
for that.
"""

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
"""What is left of a task's older groups each time that another joins them, since the policy changes."""


class Past(NamedTuple):
    """Totals over some episodes of a task."""

    episodes: float = 0.0
    successes: float = 0.0
    finished: float = 0.0
    """Those that ran to their end, of which alone the length is known."""
    tokens: float = 0.0
    turns: float = 0.0


class _Task(NamedTuple):
    recent: dict[int, Past]
    """By group."""
    older: Past = Past()
    until: float = -math.inf
    """The latest group in `older`."""


class History:
    """For each task, the totals of its latest groups, and of all older ones. Groups rise in number."""

    def __init__(self, tasks: dict[str, _Task] | None = None) -> None:
        self._tasks = tasks or {}

    def copy(self) -> Self:
        return type(self)(dict(self._tasks))

    def add(self, task: str, group: int, past: Past) -> None:
        recent, older, until = self._tasks.pop(key := _key(task), _Task({}))
        recent = recent | {group: _sum(recent.get(group, Past()), past)}
        if len(recent) > RECENT_GROUPS:
            until = max(until, oldest := min(recent))
            older = _sum(Past(*(FADE * total for total in older)), recent.pop(oldest))
        self._tasks[key] = _Task(recent, older, until)
        if len(self._tasks) > MOST_TASKS:
            del self._tasks[next(iter(self._tasks))]

    def of(self, task: str, before: int | None = None) -> Past:
        """No total that holds the group `before`, or a later one, is ever given."""
        recent, older, until = self._tasks.get(_key(task), _Task({}))
        limit = math.inf if before is None else before
        return _sum(*(past for group, past in (*recent.items(), (until, older)) if group < limit))

    def only(self, tasks: Iterable[str]) -> "History":
        return History({key: self._tasks[key] for key in map(_key, tasks) if key in self._tasks})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self._tasks == other._tasks

    def dumps(self) -> str:
        """One string, since an indented file would give each number a line."""
        return json.dumps(self._tasks)

    @classmethod
    def loads(cls, stored: "str | Self") -> Self:
        if isinstance(stored, cls):
            return stored
        tasks = {}
        for key, (recent, older, until) in json.loads(str(stored)).items():
            tasks[key] = _Task(
                {int(group): Past(*each) for group, each in recent.items()}, Past(*older), until
            )
        return cls(tasks)


StoredHistory = Annotated[History, PlainValidator(History.loads), PlainSerializer(History.dumps)]

HISTORY_FEATURES = ("task_success", "task_turns_left", "task_tokens_left")


def history_features(
    past: Past | np.ndarray,
    typical: tuple[float, float, float],
    turns: int | np.ndarray,
    tokens: int | np.ndarray,
) -> tuple[np.ndarray, ...]:
    """From one `Past`, or `[5, rows]` totals. A task with little past is drawn towards the `typical` episode.

    That has a chance of success, tokens and turns.
    """
    episodes, successes, finished, all_tokens, all_turns = past
    usual_tokens = (all_tokens + typical[1] / 2) / (finished + 0.5)
    usual_turns = (all_turns + typical[2] / 2) / (finished + 0.5)
    return (
        logit((successes + typical[0]) / (episodes + 1)),
        np.log(np.maximum(1, usual_turns - turns)),
        np.log1p(np.maximum(usual_tokens / 10, usual_tokens - tokens)),
    )


def _sum(*pasts: Past) -> Past:
    return Past(*map(sum, zip(*pasts, strict=True)))


def _key(task: str) -> str:
    """A task's name may be a whole prompt."""
    return hashlib.blake2b(task.encode(errors="replace"), digest_size=6).hexdigest()
