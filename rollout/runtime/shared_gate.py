"""One gate for many processes: a `Gate` in an actor, and sessions wherever their episodes run."""

import asyncio
import pickle
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any, Self

from ...calibration import Replay
from ..gating import Gate
from ..gating.controller import Controller
from ..gating.dataset import Example
from ..gating.logs import Log
from ..gating.predictor import Query, Verdict
from ..gating.session import SessionSource, warn_once
from ..gating.settings import Settings
from ..types import Metrics, Terms
from .actors import Actor, RayActor

_SILENT = Verdict(None, problem="the gate is not answering")


class GateActor:
    """Without a controller, it only follows the rules that it is sent. A restart forgets those, and with them
    what was left of their budgets, so the episodes in progress run on.
    """

    def __init__(self, controller: Controller | None) -> None:
        self._gate = Gate(controller=controller, spawn=ThreadPoolExecutor(1).submit)

    def call(
        self, method: str, arguments: tuple[object, ...], dropped: Iterable[tuple[int, int | None]] = ()
    ) -> object:
        self._gate.dropped.extend(dropped)
        return getattr(self._gate, method)(*arguments)

    def decide(self, queries: bytes) -> bytes:
        """Both ways as plain pickles, since Ray's own pickler calls Python code for every object."""
        return pickle.dumps(self._gate.decide(pickle.loads(queries)))


class _Queue(threading.local):
    """Each thread has its own, since it has its own event loop."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Query, asyncio.Future[Verdict]]] = []
        self.sender: asyncio.Task[None] | None = None
        self.deadline = 0.0


class SharedGate(SessionSource):
    """One gate for many processes, held in a Ray actor. Make it with `SharedGate.of(gate)`.

    Pass it to any Ray task or actor. It has `Gate`'s `start`, `metrics`, `save` (which writes on the actor's
    machine) and `replay`. `acheck` sends one call for all the sessions that are waiting, while `start`,
    `check` and `finish` each block for one call.

    If the actor is dead, or takes more than `timeout` seconds, episodes run on. The actor is not restarted,
    so `save` the gate with your checkpoints.
    """

    def __init__(self, actor: Actor, settings: Settings, timeout: float) -> None:
        super().__init__(settings)
        self.actor, self._timeout, self._queue = actor, timeout, _Queue()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SharedGate, (self.actor, self.settings, self._timeout)

    @classmethod
    def of(cls, gate: Gate, timeout: float = 5.0) -> Self:
        """Move a gate that has no open sessions into an actor, on the Ray cluster that you have started.

        The actor lives as long as the returned object.
        """
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            raise RuntimeError("a SharedGate needs Ray to be running; for one process, use the Gate itself")
        # No restart: it would spend the budget of lost successes a second time.
        actor = RayActor.start(GateActor, {"max_restarts": 0}, gate.controller)
        actor.send("call", "metrics", ()).result()
        return cls(actor, gate.settings, timeout)

    def metrics(self) -> Metrics:
        return self._call(None, "metrics")

    def save(self, folder: str | PathLike[str]) -> None:
        """On the actor's machine."""
        self._call(None, "save", Path(folder).resolve())

    def replay(self, logs: Iterable[Log]) -> Replay:
        return self._call(None, "replay", list(logs))

    def admit(self, task: str, visit: int | None = None) -> tuple[Terms, int]:
        return self.attempt("admit", task, visit) or (Terms(note="The gate is not answering."), 0)

    def decide(self, queries: list[Query]) -> list[Verdict]:
        return self.attempt("decide", queries) or [_SILENT] * len(queries)

    def observe(self, example: Example) -> None:
        self.attempt("observe", example)

    def attempt(self, method: str, *arguments: object) -> Any:
        """A call of the gate's method, or None if that fails."""
        try:
            return self._call(self._timeout, method, *arguments)
        except Exception as error:
            warn_once("The gate is not answering (%s), so episodes run on", type(error).__name__)

    async def adecide(self, query: Query) -> Verdict:
        """One call is in flight at a time; queries that arrive meanwhile go together in the next."""
        loop, queue = asyncio.get_running_loop(), self._queue
        if not queue.waiting:
            queue.deadline = loop.time() + self._timeout
        queue.waiting.append((query, answer := loop.create_future()))
        if queue.sender is None or queue.sender.done():
            queue.sender = asyncio.create_task(self._send(queue))
        return await answer

    async def _send(self, queue: _Queue) -> None:
        while waiting := [(query, answer) for query, answer in queue.waiting if not answer.done()]:
            queue.waiting = []
            try:
                async with asyncio.timeout_at(queue.deadline):  # that of the oldest query
                    queries = pickle.dumps([query for query, _ in waiting])
                    verdicts = pickle.loads(await self.actor.call("decide", queries))
            except (RuntimeError, TimeoutError):
                verdicts = [_SILENT] * len(waiting)
            for (_, answer), verdict in zip(waiting, verdicts, strict=True):
                if not answer.done():
                    answer.set_result(verdict)
        queue.waiting = []

    def _call(self, timeout: float | None, method: str, *arguments: object) -> Any:
        dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
        return self.actor.send("call", method, arguments, dropped).result(timeout)
