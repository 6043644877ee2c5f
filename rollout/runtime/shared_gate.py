"""Lets sessions in many processes ask a gate, or the open batches of one, that an actor holds."""

import asyncio
import pickle
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from os import PathLike
from pathlib import Path
from typing import Any, Self

from ...calibration import Replay
from ..gating import Gate, GateBatch
from ..gating.background import refit_in_background
from ..gating.examples import Example, Log
from ..gating.scale import Scale
from ..gating.session import Admission, Decider, DroppedSession, Session, SessionSource, warn_once
from ..gating.settings import Settings
from ..gating.state import GateState
from ..gating.types import Metrics, Query, SessionSetup, Verdict
from .actors import Actor, RayActor

_NO_ANSWER = Verdict(forecast=None, cause="the gate is not answering")
_CLOSED = Verdict(forecast=None, cause="the gate has already closed this episode's batch")


class ScorerActor:
    """Holds parts of open batches, and answers the queries of their episodes.

    A restart forgets every part but the first, and with them what was left of their allowances. The episodes
    of those batches then run on.
    """

    def __init__(self, part: GateBatch | None = None) -> None:
        self._parts = {part.number: part} if part else {}

    def ready(self) -> None:
        """Return once the actor is up."""

    def hold(self, part: GateBatch, still_open: Iterable[int]) -> None:
        self._parts = {number: self._parts[number] for number in still_open if number in self._parts}
        self._parts[part.number] = part

    def decide(self, queries: bytes) -> bytes:
        """Queries and verdicts travel as plain pickles, since Ray's pickler runs Python for every object."""
        verdicts = []
        for query in pickle.loads(queries):
            part = self._parts.get(query.batch)
            verdicts += part.decide([query]) if part else [_CLOSED]
        return pickle.dumps(verdicts)


class GateActor:
    """Holds the `Gate` behind a `SharedGate`."""

    def __init__(self, state: GateState) -> None:
        self._gate = Gate.load(state, spawn=refit_in_background)

    def call(self, method: str, arguments: tuple[object, ...], dropped: Iterable[DroppedSession]) -> object:
        self._gate.dropped.extend(dropped)
        return getattr(self._gate, method)(*arguments)

    def save(self, folder: Path, overwrite: bool, dropped: Iterable[DroppedSession]) -> None:
        self._gate.dropped.extend(dropped)
        self._gate.save(folder, overwrite=overwrite)

    def decide(self, queries: bytes) -> bytes:
        return pickle.dumps(self._gate.decide(pickle.loads(queries)))


class _Waiting(threading.local):
    """Holds the queries that are not yet sent. Each thread has its own, as it has its own event loop."""

    def __init__(self) -> None:
        self.queries: list[tuple[Query, asyncio.Future[Verdict]]] = []
        self.deadline = 0.0
        """When the oldest of them runs out of time."""
        self.sender: asyncio.Task[None] | None = None

    def use(self, loop: asyncio.AbstractEventLoop) -> None:
        """Forget what an earlier event loop of this thread left unfinished."""
        if self.sender and self.sender.get_loop() is not loop:
            self.queries = []
            self.sender = None


class _ActorClient(Decider):
    """Sends queries to an actor. If the actor is dead, or takes over `timeout` seconds, episodes run on."""

    def __init__(self, actor: Actor, timeout: float) -> None:
        super().__init__()
        self.actor = actor
        self._timeout = timeout
        self._waiting = _Waiting()

    def decide(self, queries: list[Query]) -> list[Verdict]:
        verdicts = self._attempt("decide", pickle.dumps(queries))
        return pickle.loads(verdicts) if verdicts else [_NO_ANSWER] * len(queries)

    async def adecide(self, query: Query) -> Verdict:
        """One call is in flight at a time, and the queries that arrive meanwhile go together in the next."""
        loop = asyncio.get_running_loop()
        waiting = self._waiting
        waiting.use(loop)
        if not waiting.queries:
            waiting.deadline = loop.time() + self._timeout
        answer = loop.create_future()
        waiting.queries.append((query, answer))
        if waiting.sender is None or waiting.sender.done():
            waiting.sender = asyncio.create_task(self._send_waiting(waiting))
        return await answer

    async def _send_waiting(self, waiting: _Waiting) -> None:
        while waiting.queries:
            sent = [(query, answer) for query, answer in waiting.queries if not answer.done()]
            waiting.queries = []
            if not sent:
                return
            try:
                async with asyncio.timeout_at(waiting.deadline):
                    queries = pickle.dumps([query for query, _ in sent])
                    verdicts = pickle.loads(await self.actor.call("decide", queries))
            except (RuntimeError, TimeoutError):
                verdicts = [_NO_ANSWER] * len(sent)
            for (_, answer), verdict in zip(sent, verdicts, strict=True):
                if not answer.done():  # its episode may have been cancelled
                    answer.set_result(verdict)

    def _attempt(self, method: str, *arguments: object) -> Any:
        """Call the actor, and return None if that fails."""
        try:
            return self.actor.send(method, *arguments).result(self._timeout)
        except Exception as error:
            warn_once("The gate is not answering (%s), so episodes run on", type(error).__name__)
            return None


class ScorerClient(_ActorClient):
    """Talks to a `ScorerActor`."""

    def hold(self, part: GateBatch, still_open: Iterable[int] = ()) -> None:
        """Hand the actor a part of a batch. It forgets its other parts, but for those `still_open`."""
        self._attempt("hold", part, list(still_open))

    def start(self, setup: SessionSetup, task: str, visit: int, sample: int) -> Session:
        """Begin an episode of a batch that the actor holds. `setup` comes from `GateBatch.setup`."""
        return Session(self, setup, task, visit, sample)


class SharedGate(_ActorClient, SessionSource):
    """One gate for many processes, held in a Ray actor. Make it with `SharedGate.of(gate)`.

    Pass it to any Ray task or actor. It has `Gate`'s `wants`, `start`, `metrics`, `scale`, `save` (which
    writes on the actor's machine) and `replay`. `acheck` sends one call for all the waiting sessions, while
    `wants`, `start`, `check` and `finish` each block for one call.

    If the actor is dead, or takes more than `timeout` seconds, episodes run on. The actor is not restarted,
    so `save` the gate with your checkpoints.
    """

    def __init__(self, actor: Actor, settings: Settings, timeout: float) -> None:
        super().__init__(actor, timeout)
        self.settings = settings

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SharedGate, (self.actor, self.settings, self._timeout)

    @classmethod
    def of(cls, gate: Gate, timeout: float = 5.0) -> Self:
        """Move a gate that has no open sessions into an actor, on the Ray cluster that you have started.

        The actor lives as long as the returned object.
        """
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            raise RuntimeError("a SharedGate needs Ray to be running; for one process, use the Gate itself")
        # A restart would spend the budget of lost successes a second time.
        actor = RayActor.start(GateActor, {"max_restarts": 0}, gate.snapshot())
        shared = cls(actor, gate.settings, timeout)
        shared.metrics()  # this waits until the actor is up
        return shared

    def metrics(self) -> Metrics:
        return self._call("metrics").result()

    def scale(self) -> Scale | None:
        return self._call("scale").result()

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        self.actor.send("save", Path(folder).resolve(), overwrite, self._take_dropped()).result()

    def replay(self, logs: Iterable[Log]) -> Replay:
        return self._call("replay", list(logs)).result()

    def weigh_group(self, task: str, visit: int) -> float:
        weight = self._attempt("call", "weigh_group", (task, visit), self._take_dropped())
        return 1.0 if weight is None else weight

    def admit(self, task: str, visit: int | None, sample: int | None) -> Admission:
        admitted = self._attempt("call", "admit", (task, visit, sample), self._take_dropped())
        if admitted:
            return admitted
        setup = SessionSetup(success_at=self.settings.success_at, note="The gate is not answering.")
        return Admission(setup, visit=visit or 0, sample=sample or 0)

    def observe(self, example: Example) -> None:
        self._attempt("call", "observe", (example,), self._take_dropped())

    def _call(self, method: str, *arguments: object) -> Future[Any]:
        return self.actor.send("call", method, arguments, self._take_dropped())

    def _take_dropped(self) -> list[DroppedSession]:
        return [self.dropped.popleft() for _ in range(len(self.dropped))]
