"""The engine's end of the tap: it fetches activations from vLLM's worker process."""

import asyncio
from typing import Any

import numpy as np


class Fetcher:
    """One call to the tap is in flight at a time, for all that have ended or paused since the last."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._issued = 0
        self._open: set[int] = set()
        self._wanted: list[tuple[int, int, asyncio.Future[np.ndarray]]] = []
        self._due = False
        self._sender: asyncio.Task[None] | None = None

    def open(self) -> int:
        self._open.add(self._issued)
        self._issued += 1
        return self._issued - 1

    async def take(self, number: int, position: int, last: bool = True) -> np.ndarray:
        answer = asyncio.get_running_loop().create_future()
        self._wanted.append((number, position, answer))
        if last:
            self._open.discard(number)
        self._call()
        return await answer

    def close(self, number: int, tapped: bool) -> None:
        """The next call tells the tap to forget the request."""
        if number in self._open:
            self._open.remove(number)
            if tapped:
                self._call()

    def _call(self) -> None:
        self._due = True
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())

    async def _send(self) -> None:
        while self._due:
            wanted, self._wanted, self._due = self._wanted, [], False
            arguments = [[number, position] for number, position, _ in wanted], self._issued, list(self._open)
            try:
                found = (await self._llm.collective_rpc("doomcut_fetch", args=arguments))[0]
                failure: Exception = RuntimeError("the tap holds no activation for a reply")
            except Exception as error:
                found, failure = [None] * len(wanted), error
            for (_, _, answer), data in zip(wanted, found, strict=True):
                if answer.done():
                    continue
                if data is None:
                    answer.set_exception(failure)
                else:
                    answer.set_result(np.frombuffer(data, np.float32))
