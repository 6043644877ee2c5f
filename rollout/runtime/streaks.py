"""Tells a job that is broken from one with some bad tasks."""

from dataclasses import dataclass

ERRORS_IN_A_ROW = 20
LEAST_GROUPS = 8
"""A task that cannot be run fails its whole group, however large."""


@dataclass(eq=False)
class Place:
    """An episode's place in the order of starting. The order of finishing misleads: errors come first."""

    visit: int
    before: "Place | None"
    after: "Place | None" = None
    failed: bool = False


class Streak:
    """Finds long runs of failed episodes on one worker."""

    def __init__(self) -> None:
        self._last: Place | None = None

    def start(self, visit: int) -> Place:
        place = Place(visit, self._last)
        if self._last:
            self._last.after = place
        self._last = place
        return place

    def end(self, place: Place, failed: bool) -> bool:
        """Return whether this episode completes a run of errors that is long enough to stop the job."""
        if not failed:
            place.before = place.after = None  # no run crosses it, so what lies behind it can be freed
            return False
        place.failed = True
        visits = [place.visit]
        for way in ("before", "after"):
            other = getattr(place, way)
            while other and other.failed:
                visits.append(other.visit)
                other = getattr(other, way)
        return len(visits) >= ERRORS_IN_A_ROW and len(set(visits)) >= LEAST_GROUPS
