"""Runs refits in a process of their own, since a thread would hold the interpreter's lock for seconds."""

import importlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from multiprocessing.util import Finalize
from typing import Any

Spawn = Callable[..., Future]
"""Starts a refit, as `Executor.submit` does."""

IDLE_SECONDS = 600


def inline(function: Callable[..., Any], *arguments: object) -> Future:
    """Run a refit at once, in the caller's thread."""
    future: Future = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class _Fitter:
    """Holds the one fitting process that all the gates of a program share, and replaces it if it dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._stop: Finalize | None = None

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future:
        with self._lock:
            # A daemon may have no children, lest they outlive it. This one ends with its parent by itself.
            process = multiprocessing.current_process()
            is_daemon = process.daemon
            process.daemon = False
            try:
                return (self._executor or self._start()).submit(function, *arguments)
            except BrokenExecutor:
                return self._start().submit(function, *arguments)
            finally:
                process.daemon = is_daemon

    def stop(self) -> None:
        if self._stop:
            self._stop()
        self._executor = None

    def _start(self) -> Executor:
        from loky import ProcessPoolExecutor  # unlike Python's own, it does not import the main script

        self.stop()
        executor = ProcessPoolExecutor(1, timeout=IDLE_SECONDS, initializer=_serve, initargs=(os.getpid(),))
        self._executor = executor
        executor.submit(os.getpid)  # loky now sets an exit hook that waits for a fit, and ours runs first
        threading._register_atexit(self.stop)  # pyright: ignore[reportAttributeAccessIssue]
        # A child of `multiprocessing` waits for its own children as it exits, but runs its finalizers first.
        self._stop = Finalize(None, executor.shutdown, kwargs={"kill_workers": True}, exitpriority=100)
        return executor


_fitter = _Fitter()
if hasattr(os, "register_at_fork"):  # a fork does not copy the executor's threads, so the child needs its own
    os.register_at_fork(after_in_child=_fitter.__init__)


def refit_in_background(function: Callable[..., Any], *arguments: object) -> Future:
    """Start a refit in the fitting process, and return at once."""
    if not threading.main_thread().is_alive():  # Python starts no executor for a thread that outlives it
        return inline(function, *arguments)
    return _fitter.submit(function, *arguments)


def warm_up() -> None:
    """Start the fitting process and its imports now, so that the first fit need not wait for them."""
    refit_in_background(import_fitters)


def stop_refits() -> None:
    """End the process now, if there is one, even in the middle of a fit. A later refit starts another."""
    _fitter.stop()


def import_fitters() -> None:
    importlib.import_module("...probes.fit_combined", __package__)


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
