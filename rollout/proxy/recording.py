"""Keeps a copy of a response as it passes. The copy is read afterwards, so that no chunk waits for that."""

from collections.abc import Callable, Mapping

from ..transcripts.limits import LARGEST_REQUEST
from .bodies import check_size, parse_reply
from .dialects import Dialect
from .errors import cause_of, warn_once
from .replies import Reply


class Recording:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.on_begin: Callable[[], None] | None = None
        self.begun = False
        """Whether the upstream has accepted the request."""
        self.complete = False
        """Whether the upstream has sent all of its response."""
        self.broken = False
        """Whether the connection to the upstream has failed."""
        self.ended = False
        """Whether the call is over. If it is neither complete nor broken, the agent stopped reading."""
        self._body = bytearray()
        self._encoding: str | None = None
        self._reply = Reply([], whole=False)
        self._read_size = 0
        self._unreadable = ""

    def begin(self, headers: Mapping[str, str]) -> None:
        self.begun = True
        self._encoding = headers.get("Content-Encoding")
        if self.on_begin:
            self.on_begin()

    def add(self, chunk: bytes) -> None:
        if len(self._body) <= LARGEST_REQUEST:  # the rest still reaches the agent
            self._body += chunk

    def end(self) -> None:
        reply = self.reply()
        self.ended = True
        self._body = bytearray()
        if not reply.whole or reply.failed:
            return
        if self._unreadable:
            warn_once("A reply could not be read, so the agent's copy of it is used: %s", self._unreadable)
        elif reply.tokens is None:
            warn_once(
                "Replies without `usage` are counted in characters. To count the tokens of a stream, ask for "
                'stream_options={"include_usage": true}'
            )

    def reply(self) -> Reply:
        """Read what has passed so far. A client may act on a stream's last event before it is closed."""
        if len(self._body) > self._read_size:
            self._read()
        reply = self._reply
        if self._unreadable:  # the agent's client may well read it
            return Reply([], whole=self.complete, failed=self.broken)
        return reply._replace(failed=reply.failed or (self.broken and not reply.whole))

    def _read(self) -> None:
        self._read_size = len(self._body)
        self._unreadable = ""
        try:
            check_size(len(self._body))
            self._reply = self.dialect.read_reply(parse_reply(bytes(self._body), self._encoding))
        except Exception as error:  # an upstream may send anything, or only a part of it
            self._unreadable = cause_of(error)
