"""Follows the gate's batches from the prompts that go out to the episodes that are trained on.

verl's asynchronous modes train on whichever groups have finished, so a step holds parts of several batches,
and a batch may last through several updates of the weights. In the synchronous mode, a step is one batch.
"""

from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...gating.batches import GateBatch

MOST_STEPS = 32
"""A group that is still running after so many steps counts as lost, or it would hold up all later batches."""


@dataclass
class OpenBatch:
    batch: GateBatch
    step: int
    """The step in which it was opened."""
    started: int
    """The number of its episodes."""
    awaited: set[str]
    """verl's uids of the groups that have not come back."""
    episodes: list[Any] = field(default_factory=list)

    @property
    def lost(self) -> int:
        """verl drops an episode whose loop or reward function raises, and a group that is too stale."""
        return self.started - len(self.episodes)


class OpenBatches:
    def __init__(self) -> None:
        self._open: deque[OpenBatch] = deque()

    @property
    def numbers(self) -> list[int]:
        return [each.batch.number for each in self._open]

    def add(self, batch: OpenBatch) -> None:
        self._open.append(batch)

    def receive(self, episodes: Iterable[tuple[str, Any]]) -> None:
        """Take in episodes, each with its group's uid. One that began before a resume belongs to no batch."""
        for uid, episode in episodes:
            for each in self._open:
                if uid in each.awaited:
                    each.episodes.append(episode)

    def pop_ended(self, *, queued: Container[str], step: int) -> list[OpenBatch]:
        """Return the oldest batches, as far as none of their groups is still `queued` in verl."""
        for each in self._open:
            each.awaited = {uid for uid in each.awaited if uid in queued}
        ended = []
        while self._open and (not self._open[0].awaited or step - self._open[0].step > MOST_STEPS):
            ended.append(self._open.popleft())
        return ended
