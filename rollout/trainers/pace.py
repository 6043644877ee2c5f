"""Tells whether generation sets the pace of a trainer that learns while its rollouts go on."""

from collections import deque

RECENT_STEPS = 16
"""Rollouts arrive in bursts, so one step's wait says little."""
LEAST_WAIT = 0.05
"""If the trainer has waited for rollouts for this share of its recent steps, generation sets the pace."""


class Pace:
    def __init__(self) -> None:
        self._is_first_step = True
        self._steps: deque[tuple[float, float]] = deque(maxlen=RECENT_STEPS)
        """The seconds of each, and those in which it waited for rollouts."""

    def token_seconds(self, seconds: float, *, waited: float) -> float:
        """Count a step, and return the part of it that fewer tokens would shorten: all of it, or none."""
        self._steps.append((seconds, waited))
        recent_seconds, recent_waits = map(sum, zip(*self._steps, strict=True))
        if self._is_first_step:  # it waits for the queue to fill, whatever sets the pace afterwards
            self._steps.clear()
            self._is_first_step = False
        return seconds if recent_waits > LEAST_WAIT * recent_seconds else 0.0
