"""Runs async tools and rewards on one event loop for the whole process.

A module's semaphore, lock or HTTP client belongs to the loop that first uses it, so episodes must share it.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import Context
from functools import cache
from typing import Any

from ..hosting.host import interrupt_thread

POLL_SECONDS = 0.1
"""A waiting thread wakes this often, since it can be interrupted only while it runs Python code."""
GIVE_WAY_SECONDS = 1.0
"""For a call that has timed out to let go of the loop."""


class _LoopThread:
    def __init__(self) -> None:
        self.stuck = False
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._serve, name="doomcut-tools", daemon=True)
        self.thread.start()

    def run(self, work: Awaitable[Any], context: Context) -> Any:
        result: Future[Any] = Future()
        tasks: list[asyncio.Task[None]] = []
        # An interrupt inside a future's own `wait` can leave its lock held, and the loop would hang on that.
        ended = threading.Lock()
        ended.acquire()
        result.add_done_callback(lambda _: ended.release())

        def start() -> None:
            tasks.append(self.loop.create_task(_report(work, result), context=context))

        try:
            # The call may be running, and this thread be interrupted, before this line has returned.
            self.loop.call_soon_threadsafe(start)
            while not ended.acquire(timeout=POLL_SECONDS):
                pass
        except BaseException:  # the episode has timed out, or was cancelled
            self._stop(tasks, result)
            raise
        return result.result()

    def _stop(self, tasks: list[asyncio.Task[None]], result: Future[Any]) -> None:
        """Cancel a call, and interrupt it if it computes or blocks without ever awaiting."""
        # The loop runs callbacks in order, so `start` has made the task by then, if it ever will.
        self.loop.call_soon_threadsafe(lambda: tasks[0].cancel() if tasks else None)
        deadline = time.monotonic() + GIVE_WAY_SECONDS
        while not wait([result], POLL_SECONDS).done:
            holds_loop = asyncio.current_task(self.loop) in tasks
            if holds_loop:  # even past the deadline, or on a busy machine a call could spin for ever
                interrupt_thread(self.thread)
            if time.monotonic() > deadline:
                self.stuck |= holds_loop
                return

    def _serve(self) -> None:
        asyncio.set_event_loop(self.loop)
        while True:
            with suppress(BaseException):  # such as `SystemExit`, from a task that a tool started
                self.loop.run_forever()


_lock = threading.Lock()
_shared: _LoopThread | None = None


def run_on_shared_loop(work: Awaitable[Any], context: Context) -> Any:
    """Wait for the work, from one of many episodes' threads."""
    global _shared
    with _lock:
        # A forked process does not inherit the thread.
        if _shared is None or _shared.stuck or not _shared.thread.is_alive():
            _shared = _LoopThread()
        shared = _shared
    return shared.run(work, context)


def run_on_this_thread(work: Awaitable[Any], context: Context) -> Any:
    """Run the work in a process that has one episode at a time, where tools may need the main thread."""
    result: Future[Any] = Future()
    _runner().run(_report(work, result), context=context)
    return result.result()


@cache
def _runner() -> asyncio.Runner:
    return asyncio.Runner()


async def _report(work: Awaitable[Any], result: Future[Any]) -> None:
    try:
        result.set_result(await work)
    except BaseException as error:
        result.set_exception(error)
