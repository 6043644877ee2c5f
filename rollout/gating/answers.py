"""Remembers what `Gate.wants` said of each group, so that the group's episodes carry its weight."""

import json
from collections import deque
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator

from ...probes.history import task_key

MOST_ANSWERS = 100_000


class Answers:
    """Holds the latest groups' weights: 1 over the chance of a yes, or 0 after a no."""

    def __init__(self, rows: Iterable[tuple[str, int, float]] = ()) -> None:
        self._by_task: dict[str, dict[int, float]] = {}
        self._order: deque[tuple[str, int]] = deque()
        for key, visit, weight in rows:
            self._add(key, visit, weight)

    def add(self, task: str, visit: int, weight: float) -> None:
        self._add(task_key(task), visit, weight)

    def of(self, task: str, visit: int | None) -> float | None:
        """Return the group's weight, or None if nobody has asked about it."""
        if visit is None or not self._order:
            return None
        return self._by_task.get(task_key(task), {}).get(visit)

    def only(self, tasks: Iterable[str]) -> "Answers":
        keys = set(map(task_key, tasks)) & self._by_task.keys()
        return Answers((key, *answer) for key in keys for answer in self._by_task[key].items())

    def copy(self) -> "Answers":
        return Answers(self._rows())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Answers) and self._by_task == other._by_task

    def dumps(self) -> str:
        """Return one string, since an indented JSON file would give each number a line."""
        return json.dumps(self._rows())

    @classmethod
    def loads(cls, stored: "str | Self") -> Self:
        return stored if isinstance(stored, cls) else cls(json.loads(str(stored)))

    def _rows(self) -> list[tuple[str, int, float]]:
        return [(key, visit, self._by_task[key][visit]) for key, visit in self._order]

    def _add(self, key: str, visit: int, weight: float) -> None:
        self._by_task.setdefault(key, {})[visit] = weight
        self._order.append((key, visit))
        if len(self._order) > MOST_ANSWERS:
            oldest_key, oldest_visit = self._order.popleft()
            del self._by_task[oldest_key][oldest_visit]
            if not self._by_task[oldest_key]:
                del self._by_task[oldest_key]


StoredAnswers = Annotated[Answers, PlainValidator(Answers.loads), PlainSerializer(Answers.dumps)]
