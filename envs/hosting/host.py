"""A thread for one episode, which makes its environment's calls or passes them to a process."""

import asyncio
import ctypes
import queue
import resource
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from ..contract import Answer
from ..suite import Suite
from .guard import EnvError, GuardedEnv, Interrupted, describe
from .processes import ProcessEnv

OPEN_FILES = 2**16
"""Each slot takes a few, for its event loop or its process, and the usual limit is 1,024."""


class Host:
    """Calls are made in order, and `close` is the last. The thread never keeps a program from ending."""

    def __init__(self, suite: Suite) -> None:
        allow_open_files()
        self._env = ProcessEnv(suite) if suite.isolation == "process" else GuardedEnv(suite)
        self._calls: queue.SimpleQueue[tuple[Future[Answer | None], str, tuple]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._running = None
        """The method that is running, while it can still be interrupted."""
        self._clock: int | None = None
        self._thread = threading.Thread(target=self._main, name="doomcut-env", daemon=True)
        self._thread.start()

    def submit(self, method: str, *arguments: Any) -> Future[Answer | None]:
        """Queue `check`, `make`, `reset` with a task and a seed, `step` with an action, or `close`."""
        answer: Future[Answer | None] = Future()
        self._calls.put((answer, method, arguments))
        return answer

    def interrupt(self, even_close: bool = False) -> None:
        """Raise an exception in the running call. On a thread, that waits for Python code to run."""
        if isinstance(self._env, ProcessEnv):
            self._env.interrupt()
            return
        with self._lock:
            if self._running and (even_close or self._running != "close"):
                self._running = None
                interrupt_thread(self._thread)

    def abandon(self) -> None:
        """End its process. A thread cannot be ended."""
        if isinstance(self._env, ProcessEnv):
            self._env.kill()

    def cpu_seconds(self) -> float:
        """Return the thread's CPU time, or 0 once it has ended or where threads have no clock.

        Reading /proc instead would wait for the interpreter at every file, for seconds if a thread spins.
        """
        with suppress(OSError):
            if self._clock is not None:
                return time.clock_gettime(self._clock)
        return 0.0

    def _main(self) -> None:
        method = ""
        loop = None
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        while method != "close":
            answer, method, arguments = self._calls.get()
            if not answer.set_running_or_notify_cancel():
                continue
            try:
                if loop is None and isinstance(self._env, GuardedEnv):
                    # Code that was written for a main thread expects to find one.
                    loop = asyncio.new_event_loop()
                    asyncio.set_event_loop(loop)
                answer.set_result(self._call(method, arguments))
            except BaseException as error:
                answer.set_exception(error if isinstance(error, EnvError) else EnvError(describe(error)))
        if loop:
            loop.close()

    def _call(self, method: str, arguments: tuple) -> Answer | None:
        try:
            self._running = method
            return self._env.call(method, *arguments)
        finally:
            with self._lock:
                self._running = None


def interrupt_thread(thread: threading.Thread) -> None:
    """Raise `Interrupted` in the thread, when it next runs Python code."""
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Interrupted))


@cache
def allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard)), hard))
