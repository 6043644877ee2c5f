"""Closes the environment of an aborted episode, so that its sandbox is freed at once.

TRL has no such hook, and shows every public method to the model as a tool. So the method is `_close`. A
public `close` serves too, as long as it takes no argument. TRL keeps its environments in a pool, and resets
them for later episodes. A closed one leaves the pool, and TRL makes a new one where that runs short.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

_FAILED = "The environment of an aborted episode failed to close: %r"


def release_from_batch(trainer: Any, row: int) -> None:
    """Close the environment of a row of `GRPOTrainer`'s batch, if it has one that can be closed."""
    environment = trainer.environments[row] if trainer.environments else None
    close = _close_method(environment)
    if close is None:
        return
    for pool in trainer._environment_pool.values():
        pool[:] = [each for each in pool if each is not environment]
    try:
        if not inspect.iscoroutinefunction(close):
            close()
        elif hasattr(trainer, "async_loop"):  # its async tools run there
            asyncio.run_coroutine_threadsafe(close(), trainer.async_loop).result()
        else:
            asyncio.run(close())
    except Exception as error:
        log.warning(_FAILED, error)


async def release_from_rollout(environment: object) -> None:
    """Do the same under `AsyncGRPOTrainer`, whose pools must be `ReturningPool`s.

    After every rollout, TRL calls `get_reward` and returns the environment to its pool. An attribute of the
    instance hides that method, and tells the pool whether to take the environment back.
    """
    if not hasattr(environment, "__dict__"):
        return
    close = _close_method(environment)
    vars(environment)["get_reward"] = _no_reward_once_closed if close else _no_reward
    if close is None:
        return
    try:
        await (close() if inspect.iscoroutinefunction(close) else asyncio.to_thread(close))
    except Exception as error:
        log.warning(_FAILED, error)


class ReturningPool(list[Any]):
    def append(self, environment: Any) -> None:
        attributes = getattr(environment, "__dict__", {})
        if attributes.get("get_reward") is _no_reward_once_closed:
            return
        if attributes.get("get_reward") is _no_reward:
            del attributes["get_reward"]
        super().append(environment)


async def _no_reward() -> None:
    """An aborted episode has no reward."""


async def _no_reward_once_closed() -> None:
    """Nor has one whose environment has been closed."""


def _close_method(environment: object) -> Callable[[], Any] | None:
    for name in ("_close", "close"):
        method = getattr(environment, name, None)
        if inspect.ismethod(method) and not inspect.signature(method).parameters:
            return method
    return None
