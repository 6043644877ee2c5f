"""The worker's side of a gate: one call to the scorer for all the slots that are waiting."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from .gate import Query
from .scorer import QueryBatch, Verdicts
from .types import Verdict

log = logging.getLogger(__name__)

Judge = Callable[[QueryBatch], Awaitable[Verdicts]]


class BatchingGate:
    """One call is in flight at a time; queries that arrive meanwhile go together in the next.

    A call has the deadline of its oldest query, so none waits longer than `timeout`.
    """

    def __init__(self, judge: Judge, timeout: float) -> None:
        self._judge = judge
        self._timeout = timeout
        self._waiting: list[tuple[Query, asyncio.Future[Verdict | None]]] = []
        self._sender: asyncio.Task[None] | None = None
        self._deadline = 0.0
        self._failing = False

    async def judge(self, query: Query) -> Verdict | None:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            self._deadline = loop.time() + self._timeout
        answer = loop.create_future()
        self._waiting.append((query, answer))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        return await answer

    async def _send(self) -> None:
        while waiting := [(query, answer) for query, answer in self._waiting if not answer.done()]:
            self._waiting = []
            for (_, answer), verdict in zip(waiting, await self._call([q for q, _ in waiting]), strict=True):
                if not answer.done():
                    answer.set_result(verdict)
        self._waiting = []

    async def _call(self, queries: list[Query]) -> list[Verdict | None]:
        try:
            async with asyncio.timeout_at(self._deadline):
                columns = await self._judge(QueryBatch.of(queries))
        except Exception as error:
            if not self._failing:
                log.warning("The scorer is not answering, so episodes play on: %r", error)
            self._failing = True
            return [None] * len(queries)
        self._failing = False
        return [Verdict(*row) for row in zip(*columns, strict=True)]
