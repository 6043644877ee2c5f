"""A Gymnasium environment that an event loop can wait for."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from ...envs import Suite
from ...envs.contract import Answer
from ...envs.hosting import EnvError, Host
from ...envs.hosting.guard import GuardedEnv
from ..gating.outcome import checked_reward

log = logging.getLogger(__name__)

CLOSE_SECONDS = 30.0
SPINNING = 0.02
"""The share of a core above which a thread that was given up slows the others. Several share the one lock."""
GIVE_WAY_SECONDS = 0.5
"""For a `close` that spins to end, once it is interrupted."""


class AsyncEnv:
    """One episode's environment. Unless it is instant, it has a thread or a process of its own."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._host = None
        self._instant = GuardedEnv(suite) if suite.instant and suite.isolation == "thread" else None
        self._busy = False
        self._earned = 0.0
        self.spinning = False
        """After `close`: whether a call goes on computing, which only the end of the process will stop."""

    async def reset(self, task: str, seed: int) -> Answer:
        self._host = None if self._instant else Host(self._suite)
        return await self._call("reset", task, seed)

    async def step(self, action: Any) -> Answer:
        answer = await self._call("step", action)
        self._earned = checked_reward(self._earned + checked_reward(answer.reward))
        return answer

    async def close(self, seconds: float = CLOSE_SECONDS, overdue: bool = False) -> bool:
        """Whether it closed cleanly and in time. A failure is logged, never raised.

        A call that is still running gets half the time before it is interrupted, or none if it is `overdue`.
        """
        try:
            if self._instant:
                self._instant.call("close")
            elif self._host:
                await self._close(self._host, seconds, overdue)
        except EnvError as error:
            log.warning("An environment failed to close: %s", error)
            return False
        return True

    async def _close(self, host: Host, seconds: float, overdue: bool) -> None:
        closing = asyncio.wrap_future(host.submit("close"))
        started = time.monotonic()
        if not await _ends_by(closing, started + (0 if self._busy and overdue else seconds / 2)):
            host.interrupt()
            before = host.cpu_seconds()
            since = time.monotonic()
            if not await _ends_by(closing, started + seconds):
                if host.cpu_seconds() - before > SPINNING * (time.monotonic() - since):
                    host.interrupt(even_close=True)
                    self.spinning = not await _ends_by(closing, time.monotonic() + GIVE_WAY_SECONDS)
                host.abandon()
                closing.add_done_callback(lambda late: late.exception())
                raise EnvError(f"it took over workers.close_timeout={seconds:g} s")
        closing.result()

    async def _call(self, method: str, *arguments: Any) -> Any:
        if self._instant:
            return self._instant.call(method, *arguments)
        assert self._host
        self._busy = True
        answer = await asyncio.wrap_future(self._host.submit(method, *arguments))
        self._busy = False
        return answer


async def _ends_by(work: asyncio.Future[Any], deadline: float) -> bool:
    """The episode is over, so a cancellation must not cut this short: its worker would be killed next."""
    while not work.done() and time.monotonic() < deadline:
        with suppress(asyncio.CancelledError):
            await asyncio.wait([work], timeout=deadline - time.monotonic())
    return work.done()
