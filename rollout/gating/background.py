"""Runs refits in a process of their own, since a thread would hold the interpreter's lock for seconds."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.util import Finalize
from typing import Any

IDLE_SECONDS = 600

_stop: Finalize | None = None


def refit_in_background(function: Callable[..., Any], *arguments: object) -> Future:
    """Start a refit, and return at once. Pass this to a `Gate` as `spawn`.

    loky's executor starts its process again if that dies, and does not import the caller's main script.
    """
    from loky import get_reusable_executor

    global _stop
    executor = get_reusable_executor(1, timeout=IDLE_SECONDS, initializer=_serve, initargs=(os.getpid(),))
    if _stop:
        _stop.cancel()
    # A child of `multiprocessing` waits for its own children as it exits, but runs its finalizers first.
    _stop = Finalize(None, executor.shutdown, kwargs={"kill_workers": True}, exitpriority=100)
    return executor.submit(function, *arguments)


def stop_refits() -> None:
    """End the process now, if there is one, even in the middle of a fit. A later refit starts another."""
    if _stop:
        _stop()


def _serve(parent: int) -> None:
    """Leave the CPU and Ctrl-C to the parent, and end when it does, even if it is killed."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
