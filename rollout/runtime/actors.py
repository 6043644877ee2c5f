"""An actor is an object that is called by messages: in a process of Ray's, or on a thread of this one."""

import asyncio
import inspect
import os
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from ...envs.hosting import describe
from ...envs.masking import mask_secrets
from ..types import last_line
from .streaks import Streak

T = TypeVar("T")

CLOSE_SECONDS = 20.0


class ActorError(RuntimeError):
    """A call raised an error."""


class ActorDied(ActorError):
    """Its process has ended. It may be restarting."""


class Actor(ABC):
    absent = False
    """Whether its process was last known to be gone, as when its node is lost."""
    spinning = False
    """Whether an environment computes in it for ever, so that it is to be replaced."""

    @cached_property
    def streak(self) -> Streak:
        """A worker's failed episodes in a row. They may span collections, which can be small."""
        return Streak()

    @abstractmethod
    def send(self, method: str, *arguments: object) -> Future[Any]: ...

    @abstractmethod
    def kill(self, restart: bool = False) -> None: ...

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            return await asyncio.wrap_future(self.send(method, *arguments))
        except Exception as error:
            raise self._explained(error) from error

    async def running(self) -> None:
        """Returns once its process is up."""
        return

    async def replace(self) -> None:
        """End a process that still answers, so that it restarts. Returns once it is gone."""
        raise ActorError("runtime=local cannot replace it")

    def _explained(self, error: Exception) -> ActorError:
        return ActorError(describe(error))


class RayActor(Actor):
    """An actor in a process of Ray's. It pickles as its name, which is far cheaper to send than a handle."""

    def __init__(self, name: str, handle: Any = None) -> None:
        self.name = name
        self._handle = handle

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RayActor, (self.name,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RayActor) and other.name == self.name

    @classmethod
    def start(cls, kind: type, options: dict[str, object], *arguments: object) -> "RayActor":
        """Start `kind(*arguments)` as an actor, which by default restarts whenever it dies.

        The arguments travel inside the class, which Ray keeps. Large ones would otherwise go to the object
        store, and be gone by the time the actor restarts.
        """
        import ray

        def start(self: object) -> None:
            kind.__init__(self, *arguments)

        bound = type(kind.__name__, (kind,), {"__init__": start, "__module__": __name__})
        name = f"doomcut-{uuid.uuid4().hex}"
        chosen: dict[str, Any] = {"max_restarts": -1, "num_cpus": 0, "name": name} | options
        return cls(name, ray.remote(bound).options(**chosen).remote())

    @property
    def handle(self) -> Any:
        import ray

        if self._handle is None:
            self._handle = ray.get_actor(self.name)
        return self._handle

    def send(self, method: str, *arguments: object) -> Future[Any]:
        return getattr(self.handle, method).remote(*arguments).future()

    def kill(self, restart: bool = False) -> None:
        import ray

        ray.kill(self.handle, no_restart=not restart)

    async def running(self) -> None:
        """Ray spends a retry on each second that the process is not up."""
        await self.handle.__ray_ready__.options(max_task_retries=-1).remote()

    async def replace(self) -> None:
        """After `kill`, it might go on answering for a moment, and be taken for its successor."""
        with suppress(ActorError, TimeoutError):
            await asyncio.wait_for(self.call("close"), CLOSE_SECONDS)
        try:
            await asyncio.wait_for(self.call("__ray_call__", lambda _: os._exit(1)), CLOSE_SECONDS)
        except TimeoutError:
            self.kill(restart=True)
        except ActorDied:
            pass

    def _explained(self, error: Exception) -> ActorError:
        from ray.exceptions import RayActorError

        if isinstance(error, RayActorError):
            return ActorDied(last_line(error))
        return ActorError(mask_secrets(last_line(error)))


class LoopThread:
    """An event loop on a thread of its own, since the caller's thread may already run one."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._main, name="doomcut", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[object, object, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        """Cancels whatever is still running."""
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(CLOSE_SECONDS)

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._closing.wait())


class LocalActor(Actor):
    """An actor on a thread of this process, for `runtime=local`."""

    def __init__(self, target: object) -> None:
        self.target = target
        self._thread = LoopThread()

    def send(self, method: str, *arguments: object) -> Future[Any]:
        if self._thread.loop.is_closed():
            raise ActorError("it has been ended")

        async def invoke() -> object:
            result = getattr(self.target, method)(*arguments)
            return await result if inspect.isawaitable(result) else result

        return self._thread.submit(invoke())

    def kill(self, restart: bool = False) -> None:
        if restart:
            raise ActorError("it stopped answering, and runtime=local cannot restart it")
        self._thread.close()
