"""Estimates how much of the gate's time an asynchronous trainer really loses.

The gate works on the event loop of all the rollouts, while the server goes on with the requests that it has.
So the rollout that called the gate waits for all of that work, and another waits only if its reply comes
meanwhile. The busier the loop is, the longer such a delay is passed on to the rollouts behind.
"""

import time

from ..reporting import Stopwatch


class HoldUps(Stopwatch):
    """Adds up the gate's calls, and the replies that they may have held up."""

    def __init__(self) -> None:
        super().__init__()
        self._squared_seconds = 0.0
        self._replies = 0
        self._cpu_clock = time.process_time()

    def add(self, seconds: float) -> None:
        super().add(seconds)
        self._squared_seconds += seconds**2

    def add_own_wait(self, seconds: float) -> None:
        """Add a wait of one rollout, during which the loop was free for the others."""
        super().add(seconds)

    def add_reply(self) -> None:
        self._replies += 1

    def take_lost(self, step_seconds: float, *, rollouts: int) -> float:
        """Return the seconds that a step lost, with so many rollouts at once, and start again from 0."""
        own_waits = self.take()
        # During a call of s seconds, `rate * s` replies come, and they wait s / 2 on average.
        rate = self._replies / step_seconds
        other_waits = rate * self._squared_seconds / 2
        self._squared_seconds = 0.0
        self._replies = 0

        busy_seconds = time.process_time() - self._cpu_clock
        self._cpu_clock += busy_seconds
        idle_share = 1 - busy_seconds / step_seconds
        lost = (own_waits + other_waits) / rollouts / idle_share if idle_share > 0 else own_waits
        return min(lost, own_waits, step_seconds)
