"""Reads the bodies of requests and replies, within the limits on their size and nesting."""

import codecs
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from io import BytesIO
from typing import Any

from aiohttp import web
from pydantic_core import from_json
from urllib3 import HTTPResponse
from urllib3.exceptions import DecodeError

from ..transcripts import limits
from .errors import UnreadableError
from .memory import Memory

EVENTS_AT_ONCE = 256
"""Parsing a stream's events in batches is several times faster than one by one, and takes little memory."""
MARKS_PER_VALUE = 8
"""A value with its key takes at most 7 of JSON's brackets, commas and quotes."""
LARGEST_MALFORMED = 16 * limits.MIB
SMALL_BODY = 2**16
"""A body of this size is always read, since a reward must get through to free its episode's memory."""


def check_size(size: int) -> None:
    limits.check_size(size, limits.LARGEST_REQUEST, "a request or a reply")


@asynccontextmanager
async def held_body(request: web.BaseRequest, memory: Memory) -> AsyncIterator[bytes]:
    """Give a request's body as it was sent, or refuse it as soon as it is known to be too large."""

    def check(size: int, *, more: int) -> None:
        check_size(size)
        if size > SMALL_BODY:
            memory.check(more)

    declared = request.content_length or 0
    check(declared, more=declared)
    body = BytesIO()
    try:
        async for chunk in request.content.iter_any():
            check(body.tell() + len(chunk), more=len(chunk))
            memory.held += body.write(chunk)
        yield body.getvalue()
    finally:
        memory.held -= body.tell()


def parse_request(request: web.BaseRequest, body: bytes) -> Any:
    text = decompressed(body, request.headers.get("Content-Encoding"))
    _check_values(text, most_values=limits.MOST_REQUEST_VALUES)
    return _parse(text)


def parse_reply(body: bytes, encoding: str | None) -> Iterator[Any]:
    """Yield the one object of a plain response, or the events of a stream. The last event may be cut off."""
    text = decompressed(body, encoding).removeprefix(codecs.BOM_UTF8).lstrip()
    _check_values(text, most_values=limits.MOST_REPLY_VALUES)
    if text.startswith(b"{"):
        yield _parse(text)
        return
    batch = []
    for data in _event_data(text):
        batch.append(data)
        if len(batch) == EVENTS_AT_ONCE:
            yield from _parse_events(batch)
            batch = []
    yield from _parse_events(batch)


def decompressed(body: bytes, encoding: str | None) -> bytes:
    """Expand a body piece by piece, so that `LimitError` comes before the memory is spent."""
    names = {name.strip() for name in (encoding or "").lower().split(",")} - {"", "identity"}
    if not names:
        return body
    if not names.issubset(HTTPResponse.CONTENT_DECODERS):
        raise UnreadableError("its Content-Encoding is unknown")
    source = HTTPResponse(BytesIO(body), {"Content-Encoding": encoding or ""}, preload_content=False)
    expanded = BytesIO()
    try:
        for chunk in source.stream(limits.MIB):
            expanded.write(chunk)
            check_size(expanded.tell())
    except DecodeError:
        raise UnreadableError("it cannot be decompressed") from None
    return expanded.getvalue()


def _parse(text: bytes) -> Any:
    """`json` is slower, and decodes the whole text first, at four bytes a character if it has an emoji."""
    try:
        return from_json(text, cache_strings="keys")
    except ValueError:  # it may be too deep, or have half of a surrogate pair, which only `json` reads
        if not text.isascii():
            limits.check_size(len(text), LARGEST_MALFORMED, "malformed JSON that is not ASCII")
        return limits.parse_json(text)


def _check_values(text: bytes, *, most_values: int) -> None:
    if len(text) <= most_values:
        return
    # A string may hold JSON that is parsed in its turn, so the marks inside strings are bounded too.
    most_marks = MARKS_PER_VALUE * most_values
    if len(text) > most_marks and sum(map(text.count, b'[]{},"')) > most_marks:
        raise limits.LimitError(f"it is over the limit of {most_values:,} values, with those in its strings")
    limits.check_structure(text, most_values=most_values)


def _event_data(stream: bytes) -> Iterator[bytes]:
    """Yield the data of each server-sent event, which may be spread over several lines."""
    data = bytearray()
    for line in BytesIO(stream.replace(b"\r\n", b"\n").replace(b"\r", b"\n")):
        # Some servers leave out the empty line between two events.
        if data and (line == b"\n" or line.startswith((b'data: {"', b'data:{"', b"data: [DONE]"))):
            yield bytes(data)
            data.clear()
        if line.startswith(b"data:") and (data or b"{" in line):
            data += line[5:]
    if data:
        yield bytes(data)


def _parse_events(batch: list[bytes]) -> list[Any]:
    """Parse some events, and leave out any that are not JSON."""
    try:
        return _parse(b"[%b]" % b",".join(batch))
    except limits.LimitError:
        raise
    except ValueError:
        if len(batch) == 1:
            return []
    return [event for data in batch for event in _parse_events([data])]
