"""Closes the environment of an aborted episode, so that its sandbox is freed at once.

TRL has no such hook, and shows every public method to the model as a tool. So the method is `_close`. A
public `close` serves too, as long as it takes no argument. TRL keeps its environments in a pool, and resets
them for later episodes. A closed one leaves the pool, and a new one takes its place.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, SupportsIndex

log = logging.getLogger(__name__)

_FAILED = "The environment of an aborted episode failed to close: %r"
_NOT_REPLACED = "No environment could be made in the place of a closed one. One is made when it is needed: %r"


class BatchEnvironments:
    """Closes and replaces those of `GRPOTrainer`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._closed_names: list[str | None] = []

    def release(self, row: int) -> None:
        """Close the environment of a row of the batch, if it has one that can be closed."""
        trainer = self._trainer
        environment = trainer.environments[row] if trainer.environments else None
        close = _close_method(environment)
        if close is None:
            return
        name = trainer._batch_environments[row]
        pool = trainer._environment_pool[name]
        pool[:] = [each for each in pool if each is not environment]
        self._closed_names.append(name)
        try:
            if not inspect.iscoroutinefunction(close):
                close()
            elif hasattr(trainer, "async_loop"):  # its async tools run there
                asyncio.run_coroutine_threadsafe(close(), trainer.async_loop).result()
            else:
                asyncio.run(close())
        except Exception as error:
            log.warning(_FAILED, error)

    def replace_closed(self) -> None:
        """TRL would do this by itself, but then the time would not be known for the gate's."""
        while self._closed_names:
            name = self._closed_names.pop()
            try:
                self._trainer._environment_pool[name].append(self._trainer.environment_factories[name]())
            except Exception as error:
                log.warning(_NOT_REPLACED, error)


class ReturningPool(list[Any]):
    """Takes the place of a pool of `AsyncGRPOTrainer`, and notes which environment each rollout gets."""

    def __init__(self, environments: Iterable[Any], factory: Callable[[], Any]) -> None:
        super().__init__(environments)
        self.factory = factory

    def __bool__(self) -> bool:
        """TRL then takes every environment by `pop`, the new ones too."""
        return True

    def pop(self, index: SupportsIndex = -1) -> Any:
        environment = super().pop(index) if len(self) else self.factory()
        _taken.set((environment, self))
        return environment

    def append(self, environment: Any) -> None:
        attributes = getattr(environment, "__dict__", {})
        if attributes.get("get_reward") is _no_reward_once_closed:
            return
        if attributes.get("get_reward") is _no_reward:
            del attributes["get_reward"]
        super().append(environment)


_taken: ContextVar[tuple[object, ReturningPool] | None] = ContextVar("taken", default=None)
"""TRL starts a rollout's task straight after taking its environment, so the task inherits this."""


async def release_from_rollout() -> None:
    """Close and replace the environment of the running rollout, if it has one that can be closed.

    After every rollout, TRL calls `get_reward` and returns the environment to its pool. An attribute of the
    instance hides that method, and tells the pool whether to take the environment back.
    """
    environment, pool = _taken.get() or (None, None)
    if pool is None or not hasattr(environment, "__dict__"):
        return
    close = _close_method(environment)
    vars(environment)["get_reward"] = _no_reward_once_closed if close else _no_reward
    if close is None:
        return
    try:
        await (close() if inspect.iscoroutinefunction(close) else asyncio.to_thread(close))
    except Exception as error:
        log.warning(_FAILED, error)
    try:
        # TRL would call the factory on the event loop, where a slow one holds up every rollout.
        pool.append(await asyncio.to_thread(pool.factory))
    except Exception as error:
        log.warning(_NOT_REPLACED, error)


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
