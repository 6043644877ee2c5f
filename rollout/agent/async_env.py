"""A Gymnasium environment that an event loop can wait for."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import gymnasium

from ...envs import Suite
from ...envs.contract import Answer, read_reset, read_step

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10.0

T = TypeVar("T")


class AsyncEnv:
    """One episode's environment. Unless it is instant, all its calls are made on one thread of its own."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._thread = None if suite.instant else ThreadPoolExecutor(1, "doomcut-env")
        self._env: gymnasium.Env[str, str] | None = None

    async def reset(self, task: str, seed: int) -> Answer:
        def make_and_reset() -> Answer:
            self._env = self._suite.make()
            return read_reset(self._env.reset(seed=seed, options={"task": task}))

        return await self._call(make_and_reset)

    async def step(self, action: Any) -> Answer:
        env = self._env
        assert env is not None
        return read_step(await self._call(lambda: env.step(action)))

    async def close(self, seconds: float = CLOSE_SECONDS) -> bool:
        """Whether it closed cleanly and in time. A failure is logged, never raised."""
        closing = self._call(lambda: self._env is None or self._env.close())
        try:
            # Shielded, so that an environment still busy with a step is closed once that step returns.
            await (asyncio.wait_for(asyncio.shield(closing), seconds) if self._thread else closing)
        except asyncio.CancelledError:
            pass  # the episode is already over, and the closing goes on
        except Exception as error:
            log.warning("An environment failed to close: %r", error)
            return False
        finally:
            if self._thread:
                self._thread.shutdown(wait=False)
        return True

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(function)) if self._thread else function()
