"""Reads the bodies of requests and replies, within the limits on their size and nesting."""

import codecs
import json
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from aiohttp import web
from urllib3 import HTTPResponse
from urllib3.exceptions import DecodeError

from ..transcripts import limits
from .errors import UnreadableError

EVENTS_AT_ONCE = 256
"""Parsing a stream's events in batches is several times faster than one by one, and takes little memory."""
MARKS_PER_VALUE = 8
"""A value with its key takes at most 7 of JSON's brackets, commas and quotes."""


def check_size(size: int) -> None:
    limits.check_size(size, limits.LARGEST_REQUEST, "a request or a reply")


async def read_body(request: web.BaseRequest) -> bytes:
    """Return a request's body as it was sent. Raises `LimitError` as soon as it is known to be too large."""
    check_size(request.content_length or 0)
    body = BytesIO()
    async for chunk in request.content.iter_any():
        body.write(chunk)
        check_size(body.tell())
    return body.getvalue()


def parse_request(request: web.BaseRequest, body: bytes) -> Any:
    text = decompressed(body, request.headers.get("Content-Encoding"))
    _check_structure(text, most_values=limits.MOST_REQUEST_VALUES)
    return json.loads(text)


def parse_reply(body: bytes, encoding: str | None) -> Iterator[Any]:
    """Yield the one object of a plain response, or the events of a stream. The last event may be cut off."""
    text = decompressed(body, encoding).removeprefix(codecs.BOM_UTF8).lstrip()
    _check_structure(text, most_values=limits.MOST_REPLY_VALUES)
    if text.startswith(b"{"):
        yield json.loads(text)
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


def _check_structure(text: bytes, *, most_values: int) -> None:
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
        return json.loads(b"[%b]" % b",".join(batch))
    except ValueError:
        if len(batch) == 1:
            return []
    return [event for data in batch for event in _parse_events([data])]
