"""Keeps a training step full when the gate passes over some of its groups."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..gating import Gate
from ..gating.draws import stable_hash

Row = TypeVar("Row")

RECENT_OFFERS = 128
"""Replacements come from so many of the latest offers, or from all of a larger step's. With more, they would
lag behind a curriculum."""
FEWEST_OFFERS = 16
"""With fewer to draw from, a task that is passed over would too often replace itself, and count too much."""


class Offer(NamedTuple, Generic[Row]):
    """A group that a trainer would like to run."""

    task: str
    row: Row
    """Whatever the trainer needs to run it."""
    is_gated: bool = True
    """A group that is not gated always runs."""


class Pick(NamedTuple, Generic[Row]):
    offer: Offer[Row]
    visit: int


class TaskPicker(Generic[Row]):
    """Replaces a group that the gate does not want with a random one of the trainer's recent offers.

    The replacement comes from the trainer's recent mix of tasks, and is asked about in its turn. So each task
    keeps its share of the mean gradient, and the trainer's data loader is left alone.
    """

    def __init__(self) -> None:
        self._recent: deque[Offer[Row]] = deque()

    def fill(self, offers: Sequence[Offer[Row]], gate: Gate, new_visit: Callable[[], int]) -> list[Pick[Row]]:
        """Return a group to run for each offer, in order. `new_visit` gives a number that no group has."""
        if gate.chooses_tasks:
            self._recent = deque([*self._recent, *offers], maxlen=max(RECENT_OFFERS, len(offers)))
        if len(self._recent) < FEWEST_OFFERS:
            return [Pick(offer, new_visit()) for offer in offers]
        return [self._pick(offer, gate, new_visit) for offer in offers]

    def _pick(self, offer: Offer[Row], gate: Gate, new_visit: Callable[[], int]) -> Pick[Row]:
        while True:  # this ends, since every task's chance has a floor
            visit = new_visit()
            if not offer.is_gated or gate.wants(offer.task, visit):
                return Pick(offer, visit)
            offer = self._recent[stable_hash("next task", gate.settings.seed, visit) % len(self._recent)]
