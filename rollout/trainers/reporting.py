"""Chooses what a trainer logs of its gate at each step, and says the verdict in the console."""

import logging
import time
from collections.abc import Generator
from contextlib import contextmanager

from ..gating.types import Metrics
from ..gating.verdict import RunVerdict

log = logging.getLogger(__name__)

STEPS_BETWEEN_LINES = 50


class Announcer:
    """Says the verdict when it changes, at intervals, and at the end of a run."""

    def __init__(self) -> None:
        self._latest: RunVerdict | None = None
        self._silent_steps = 0

    def see(self, verdict: RunVerdict) -> None:
        has_changed = self._latest is not None and verdict.status != self._latest.status
        self._latest = verdict
        self._silent_steps += 1
        if has_changed or self._silent_steps >= STEPS_BETWEEN_LINES:
            self.say()

    def say(self) -> None:
        """Say the latest verdict, unless it has been said."""
        if self._silent_steps:
            self._silent_steps = 0
            log.warning("%s", self._latest)  # a trainer's console shows no lower level


def keys_to_log(metrics: Metrics, *, log_all: bool) -> Metrics:
    """Return the verdict's keys, or on request all of them, under the prefix that the plugins use."""
    return {
        f"doomcut/{key}": value for key, value in metrics.items() if log_all or key.startswith("verdict/")
    }


class Stopwatch:
    """Adds up the time that a plugin spends in the gate."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextmanager
    def running(self) -> Generator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(time.perf_counter() - started)

    def add(self, seconds: float) -> None:
        self._seconds += seconds

    def take(self) -> float:
        """Return the seconds so far, and start again from 0."""
        seconds = self._seconds
        self._seconds = 0.0
        return seconds
