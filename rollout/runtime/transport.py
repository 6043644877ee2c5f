"""How episodes travel between the driver and one worker: many to a call, in both directions.

A Ray call costs as much CPU time as several turns, so there is none for each episode. One call is in flight
at a time. It hands over the episodes that wait to start, and returns once any has finished, with all that
have. An idle line thus costs nothing, and the busier it is the larger its batches.
"""

import asyncio
import itertools
import uuid
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial

from ..types import Episode, EpisodeSpec, StopReason
from .actors import Actor
from .plan import Plan


@dataclass(frozen=True)
class Orders:
    line: str
    """Names a series of calls. A worker that does not know it has restarted, and has lost its episodes."""
    opens_line: bool
    specs: dict[int, EpisodeSpec]
    """The episodes to start, by the number under which each comes back."""
    plan: Plan


class Link:
    """The driver's end. A call that fails takes with it every episode that the worker had."""

    def __init__(self, worker: Actor) -> None:
        self.worker = worker
        self._numbers = itertools.count()
        self._unsent: dict[int, EpisodeSpec] = {}
        self._answers: dict[int, asyncio.Future[Episode]] = {}
        self._caller: asyncio.Task[None] | None = None
        self._listening = False

    async def run(self, spec: EpisodeSpec, plan: Plan) -> Episode:
        """Run one episode on the worker. `plan` may change only while nothing is running."""
        self._plan = plan
        number = next(self._numbers)
        self._unsent[number] = spec
        answer = asyncio.get_running_loop().create_future()
        self._answers[number] = answer
        if self._caller is None or self._caller.done():
            self._caller = asyncio.create_task(self._call())
        elif self._listening:
            self._listening = False
            self.worker.send("hurry")
        try:
            return await answer
        finally:
            del self._answers[number]
            self._unsent.pop(number, None)

    @property
    def busy(self) -> bool:
        return bool(self._answers)

    async def close(self) -> None:
        if self._caller:
            self._caller.cancel()
            await asyncio.wait([self._caller])

    async def _call(self) -> None:
        line = None
        while any(not answer.done() for answer in self._answers.values()):
            opens_line = line is None
            line = line or uuid.uuid4().hex
            orders = Orders(line, opens_line=opens_line, specs=self._unsent, plan=self._plan)
            self._unsent = {}
            self._listening = True
            try:
                finished = await self.worker.call("exchange", orders)
                for number, episode in finished.items():
                    answer = self._answers.get(number)
                    if answer and not answer.done():
                        answer.set_result(episode)
            except Exception as error:
                line = None
                for number, answer in self._answers.items():
                    if number not in self._unsent and not answer.done():
                        answer.set_exception(error)
            self._listening = False
            await asyncio.sleep(0)  # the freed slots ask for their next episodes


class Tray:
    """The worker's end: the episodes in progress, and the finished ones that the driver has yet to fetch."""

    def __init__(self) -> None:
        self._line: str | None = None
        self._running: set[asyncio.Task[Episode]] = set()
        self._finished: dict[int, Episode] = {}
        self._news = asyncio.Event()

    def follow(self, orders: Orders) -> None:
        if orders.opens_line:
            self.cancel()  # nobody waits for them any more
            self._line = orders.line
            self._finished = {}
        elif orders.line != self._line:
            raise RuntimeError("it restarted, and lost the episodes in progress")

    def start(self, number: int, spec: EpisodeSpec, episode: Coroutine[object, object, Episode]) -> None:
        task = asyncio.create_task(episode)
        self._running.add(task)
        task.add_done_callback(partial(self._finish, self._line, number, spec))

    async def fetch(self) -> dict[int, Episode]:
        await self._news.wait()
        self._news.clear()
        finished = self._finished
        self._finished = {}
        return finished

    def hurry(self) -> None:
        self._news.set()

    def cancel(self) -> None:
        while self._running:
            self._running.pop().cancel()

    def _finish(self, line: str | None, number: int, spec: EpisodeSpec, task: asyncio.Task[Episode]) -> None:
        self._running.discard(task)
        if task.cancelled():
            episode = Episode.without_outcome(spec, StopReason.CANCELLED)
        elif task.exception():
            episode = Episode.without_outcome(spec, StopReason.ERROR, error=f"worker: {task.exception()!r}")
        else:
            episode = task.result()
        if line == self._line:
            self._finished[number] = episode
            self._news.set()
