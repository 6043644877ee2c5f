"""Keeps a copy of a response as it passes. The copy is read afterwards, so that no chunk waits for that."""

import json
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from typing import Any

from urllib3 import HTTPResponse

from .dialects import Dialect, Reply
from .errors import warn_once


def decompressed(body: bytes, encoding: str | None) -> bytes:
    if not encoding:
        return body
    return HTTPResponse(BytesIO(body), {"Content-Encoding": encoding}).data


class Recording:
    def __init__(self, dialect: Dialect) -> None:
        self.chunks: list[bytes] = []
        self.dialect = dialect
        self.begun = False
        """Whether the upstream has accepted the request."""
        self.ended = False
        self._reply = Reply([], whole=False)
        self._encoding: str | None = None

    def begin(self, headers: Mapping[str, str]) -> None:
        self.begun = True
        self._encoding = headers.get("Content-Encoding")

    def end(self) -> None:
        self._reply = self.reply()
        self.ended = True
        self.chunks = []
        if not self.begun or self._reply.failed:
            return
        if not self._reply.choices:
            warn_once("A reply was empty or unreadable, so the agent's copy of it is used, if it sends one")
        elif self._reply.whole and self._reply.tokens is None:
            warn_once(
                "Replies without `usage` are counted in characters. To count the tokens of a stream, ask for "
                'stream_options={"include_usage": true}'
            )

    def reply(self) -> Reply:
        """Read what has passed so far. A client may act on a stream's last event before it is closed."""
        if not self.chunks:
            return self._reply
        try:
            body = decompressed(b"".join(self.chunks), self._encoding)
            if body.lstrip().startswith(b"{"):
                return self.dialect.read_reply([json.loads(body)])
            return self.dialect.read_reply(_events(body))
        except Exception:  # an upstream may send anything, or only a part of it; `end` warns of that
            return self._reply


def _events(stream: bytes) -> list[Any]:
    """Return the JSON of each server-sent event. The last may be cut off."""
    lines = [line[5:] for line in stream.splitlines() if line.startswith(b"data:") and b"{" in line]
    with suppress(ValueError):
        return json.loads(b"[%b]" % b",".join(lines))  # several times faster than one by one
    return json.loads(b"[%b]" % b",".join(lines[:-1]))
