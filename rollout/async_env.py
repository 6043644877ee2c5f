"""A Gymnasium environment that an event loop can wait for."""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import gymnasium

from ..envs import Suite

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10.0

T = TypeVar("T")


class AsyncEnv:
    """One episode's environment. Unless it is instant, all its calls are made on one thread of its own."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._thread = None if suite.instant else ThreadPoolExecutor(1, "doomcut-env")
        self._env: gymnasium.Env[str, str] | None = None

    async def reset(self, task: str, seed: int) -> str:
        def make_and_reset() -> str:
            self._env = self._suite.make()
            return _text(self._env.reset(seed=seed, options={"task": task})[0])

        return await self._call(make_and_reset)

    async def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        env = self._env
        assert env is not None
        observation, reward, terminated, truncated, info = await self._call(lambda: env.step(action))
        if not math.isfinite(reward):
            raise ValueError(f"a reward must be finite, not {reward}")
        return _text(observation), float(reward), terminated, truncated, info

    async def close(self) -> bool:
        """Whether it closed cleanly and in time. A failure is logged, never raised."""
        closing = asyncio.ensure_future(self._call(lambda: self._env and self._env.close()))
        try:
            # Shielded, so that an environment still busy with a step is closed once that step returns.
            await asyncio.wait_for(asyncio.shield(closing), CLOSE_SECONDS)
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


def _text(observation: object) -> str:
    if not isinstance(observation, str):
        raise TypeError(f"an observation must be text, not {type(observation).__name__}")
    observation.encode()  # raises for a lone surrogate, which could be neither tokenised nor stored
    return observation
