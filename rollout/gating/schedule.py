"""Decides when an online gate starts a refit, and when it takes up the result.

A refit runs in the background, so when it ends depends on the machine. For a seed to repeat a run, the gate
therefore takes it up at a fixed count of episodes, half-way to the next refit. A loop that runs a model
takes far longer over those episodes than the fit does. Only a loop that is faster, such as a simulation,
finds the fit unfinished there.
"""

import asyncio
import logging
import math
from concurrent.futures import Future, wait
from threading import RLock

from .background import Spawn, refit_in_background, warm_up
from .refitting import Refit, refit
from .session import warn_once
from .state import GateState
from .window import LEAST_OF_EACH_OUTCOME, LEAST_TO_FIT

log = logging.getLogger(__name__)

RECENT_SUCCESSES = 500
"""An online gate sets its threshold on this many of the latest successes."""
WINDOWS_BETWEEN_COMPARISONS = 4
"""After choosing a layer or none, the gate keeps no other for this many windows, and then tries all again."""
GROWTH = {"training": 1.0, "collection": 0.4}
"""Early in a run, the episodes grow by this share between refits. A stale rule costs a collection more."""
WARM_UP_AFTER = 8
"""The fitting process starts after this many episodes, well before the first fit can."""

_STATES_DO_NOT_PAY = (
    "Hidden states do not improve the gate's forecasts on this job, so it has stopped reading them. It tries "
    "them again after %d episodes, and the metric gate/probe_layer shows whether it uses them"
)


class RefitSchedule:
    """Under a caller's own `spawn`, a refit is taken up as soon as it has ended, and never waited for."""

    def __init__(self, state: GateState, lock: RLock, spawn: Spawn | None) -> None:
        self._state = state
        self._lock = lock
        self._spawn = spawn
        self._running: Future[Refit] | None = None
        if state.waiting_refit:
            self._running = Future()
            self._running.set_result(state.waiting_refit)
            state.waiting_refit = None
        self._needs_warm_up = spawn is None

    def start_if_due(self) -> None:
        """Call this without the lock, so that other threads go on while `spawn` runs."""
        state = self._state
        if self._needs_warm_up and len(state.window) >= WARM_UP_AFTER:
            self._needs_warm_up = False
            warm_up()
        with self._lock:
            self.adopt_early()
            seen = state.accounts.episodes
            is_due = seen >= state.next_fit_at
            if self._running or not state.window.can_be_fitted or not (is_due or self._is_outgrown()):
                return
            interval = min(math.ceil(GROWTH[state.settings.aim] * seen), state.settings.refit_every)
            state.next_fit_at = seen + interval
            delay = interval // 2 if is_due else min(interval // 2, LEAST_TO_FIT)
            state.adopt_refit_at = 0 if self._spawn else seen + delay
            state.fitted_rarer_outcomes = state.window.rarer_outcomes
            window = state.window.copy()
            placeholder: Future[Refit] = Future()
            self._running = placeholder  # it keeps other threads from starting a second fit
        try:
            self._running = (self._spawn or refit_in_background)(refit, window, state.settings)
        finally:
            if self._running is placeholder:
                self.cancel()
            placeholder.set_exception(RuntimeError("it was replaced"))  # this wakes a thread that waits

    def wait(self) -> None:
        """Wait for the running refit, if the gate must not go on without it. Call this without the lock.

        A gate that was given a seed must not. Nor must one that has no scorer yet, as a fast loop could else
        be over before the gate had scored anything, unless the wait would stall an event loop.
        """
        running = self._running
        is_first = self._state.forecaster is None
        must_wait = "seed" in self._state.given or (is_first and not _in_event_loop())
        if running and must_wait and not self._spawn:
            wait([running])

    def before_batch(self) -> None:
        """Take up a refit that is due. Call this without the lock, since it may wait."""
        if self._running and self._state.accounts.episodes >= self._state.adopt_refit_at:
            self.wait()
            with self._lock:
                if self._state.accounts.episodes >= self._state.adopt_refit_at:
                    self._adopt()

    def hand_over(self, copy: GateState) -> None:
        """Give a copy of the state the refit that is not yet due, or else have it start one of its own."""
        running = self._running
        if running and running.done() and not running.cancelled() and not running.exception():
            copy.waiting_refit = running.result()
        elif running:
            copy.next_fit_at = 0

    def adopt_early(self) -> None:
        """Take up a refit that has ended, unless it has a fixed time."""
        if self._spawn:
            self._adopt()

    def cancel(self) -> None:
        """Give up the running refit. The next episode starts another."""
        with self._lock:
            if self._running:
                self._running = None
                self._state.next_fit_at = 0

    def _is_outgrown(self) -> bool:
        """Whether the last fit had few of one outcome, and the window now has many more.

        That happens when a policy begins to succeed, after failing for so long that refits are far apart.
        """
        fitted = self._state.fitted_rarer_outcomes
        return fitted < LEAST_OF_EACH_OUTCOME and self._state.window.rarer_outcomes >= 3 * fitted + 8

    def _adopt(self) -> None:
        """Batches that are open keep their own scorer."""
        future = self._running
        if future is None or not future.done():
            return
        self._running = None
        try:
            fitted = future.result()
        except Exception as error:
            log.warning("Refitting failed, so the gate keeps its last scorer: %r", error)
            return
        state = self._state
        state.forecaster = fitted.forecaster
        state.success_priorities = fitted.success_priorities[-RECENT_SUCCESSES:]
        state.fits += 1
        if fitted.compared_layers or fitted.rejected_probes:
            self._keep_only(fitted.forecaster.layer)

    def _keep_only(self, layer: int | None) -> None:
        """Until the layers are next compared, keep the hidden states of this layer, or of none."""
        state = self._state
        pause = WINDOWS_BETWEEN_COMPARISONS * state.settings.window
        state.compare_layers_at = state.accounts.episodes + pause
        state.kept_layer = layer
        state.keeps_states = layer is not None
        if state.keeps_states:
            state.window.keep_layer(layer)
        else:
            state.window.drop_states()
            warn_once(_STATES_DO_NOT_PAY, pause)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
