"""Activations come from vLLM's worker process over a socket of their own.

A `collective_rpc` would wait its turn behind the passes in flight, and under tensor parallelism it would keep
the scheduler from queueing the next. A call is a line of JSON; an answer is a line of sizes, then the bytes.
"""

import asyncio
import json
import socket
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from .tap import Tap

_LONGEST_LINE = 2**22


def serve(tap: Tap) -> bytes:
    """In vLLM's worker: answer one client, at the address returned."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("")  # Linux picks a name, which needs no file
    listener.listen(1)

    def answer() -> None:
        with listener:
            connection, _ = listener.accept()
        with suppress(ConnectionError), connection, connection.makefile("rb") as calls:
            for call in calls:
                found = [data or b"" for data in tap.fetch(*json.loads(call))]
                connection.sendall(b"".join([_line(list(map(len, found))), *found]))

    address = listener.getsockname()
    threading.Thread(target=answer, name="doomcut-tap", daemon=True).start()
    return address


def _line(content: object) -> bytes:
    return json.dumps(content).encode() + b"\n"


class Fetcher:
    """One call to the tap is in flight at a time, for all that have ended or paused since the last."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.broken = False
        """Whether the tap has stopped answering, for good."""
        self._issued = 0
        self.unclosed: set[int] = set()
        self._wanted: list[tuple[int, int, asyncio.Future[np.ndarray]]] = []
        self._due = False
        self._sender: asyncio.Task[None] | None = None

    def open(self) -> int:
        self.unclosed.add(self._issued)
        self._issued += 1
        return self._issued - 1

    async def take(self, number: int, position: int, last: bool = True) -> np.ndarray:
        answer = asyncio.get_running_loop().create_future()
        self._wanted.append((number, position, answer))
        if last:
            self.unclosed.discard(number)
        self._call()
        return await answer

    def close(self, number: int, tapped: bool) -> None:
        """The next call tells the tap to forget the request."""
        if number in self.unclosed:
            self.unclosed.remove(number)
            if tapped:
                self._call()

    def disconnect(self) -> None:
        if self._streams:
            with suppress(RuntimeError):  # its event loop may have closed
                self._streams[1].close()

    async def _fetch(self, arguments: object) -> list[bytes]:
        if not self._streams:
            address = (await self._llm.collective_rpc("doomcut_serve"))[0]
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(address)  # uvloop, which Ray's actors run, takes only the address of a file
            self._streams = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
        reader, writer = self._streams
        writer.write(_line(arguments))
        return [await reader.readexactly(size) for size in json.loads(await reader.readuntil())]

    def _call(self) -> None:
        self._due = True
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())

    async def _send(self) -> None:
        while self._due:
            wanted = self._wanted
            self._wanted = []
            self._due = False
            arguments = (
                [[number, position] for number, position, _ in wanted],
                self._issued,
                list(self.unclosed),
            )
            try:
                found = await self._fetch(arguments)
                failure = RuntimeError("the tap holds no activation for a reply")
            except Exception as error:
                self.broken = True
                found = [b""] * len(wanted)
                failure = RuntimeError(f"the tap does not answer: {error!r}")
            for (_, _, answer), data in zip(wanted, found, strict=True):
                if answer.done():
                    continue
                if not data:
                    answer.set_exception(failure)
                else:
                    answer.set_result(np.frombuffer(data, np.float32))
