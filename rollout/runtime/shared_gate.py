"""One gate for many processes: a `Gate` in an actor, and sessions wherever their episodes run."""

import asyncio
import sys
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

    def call(self, method: str, arguments: tuple[object, ...], dropped: Iterable[int] = ()) -> object:
        self._gate.dropped.extend(dropped)
        return getattr(self._gate, method)(*arguments)


class SharedGate(SessionSource):
    """Has `Gate`'s `start`, `metrics`, `save` and `replay`, and may be passed to any Ray task or actor.

    If the actor is dead, or does not answer in `timeout` seconds, episodes run on.
    """

    def __init__(self, actor: Actor, settings: Settings, timeout: float) -> None:
        super().__init__(settings)
        self.actor, self._timeout = actor, timeout
        self._waiting: list[tuple[Query, asyncio.Future[Verdict]]] = []
        self._sender: asyncio.Task[None] | None = None
        self._deadline = 0.0

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SharedGate, (self.actor, self.settings, self._timeout)

    @classmethod
    def of(cls, gate: Gate, timeout: float = 5.0) -> Self:
        """Move a gate that has no open sessions into an actor, which lives as long as the returned object."""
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

    def admit(self, task: str) -> tuple[Terms, int]:
        return self.attempt("admit", task) or (Terms(note="The gate is not answering."), 0)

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
        loop = asyncio.get_running_loop()
        if not self._waiting:
            self._deadline = loop.time() + self._timeout
        self._waiting.append((query, answer := loop.create_future()))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        return await answer

    async def _send(self) -> None:
        while waiting := [(query, answer) for query, answer in self._waiting if not answer.done()]:
            self._waiting = []
            try:
                async with asyncio.timeout_at(self._deadline):  # that of the oldest query
                    verdicts = await self.actor.call("call", "decide", ([query for query, _ in waiting],))
            except (RuntimeError, TimeoutError):
                verdicts = [_SILENT] * len(waiting)
            for (_, answer), verdict in zip(waiting, verdicts, strict=True):
                if not answer.done():
                    answer.set_result(verdict)
        self._waiting = []

    def _call(self, timeout: float | None, method: str, *arguments: object) -> Any:
        dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
        return self.actor.send("call", method, arguments, dropped).result(timeout)
