"""A file of JSON lines that survives a kill and a full disk."""

import mmap
import os
from pathlib import Path

from ..transcripts.files import is_whole

BACKLOG_BYTES = 64 * 2**20


class Journal:
    """Appends lines from one thread. Each is written whole or not at all, and waits while the disk fails."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.dropped = 0
        self._backlog = bytearray()
        # A killed writer may have left a last line without its end. Complete it, or else cut it off.
        with path.open("a+b") as file:
            size = file.tell()
            if not size:
                return
            with mmap.mmap(file.fileno(), 0) as mapped:
                tail = mapped[mapped.rfind(b"\n") + 1 :]
            if is_whole(tail):
                file.write(b"\n")
            elif tail:
                file.truncate(size - len(tail))

    def append(self, line: bytes = b"") -> None:
        """Write a line. Raise OSError if it, or an earlier one, is not in the file yet."""
        self._backlog += line
        try:
            if self._backlog:
                self._write()
        except OSError:
            if line and len(self._backlog) > BACKLOG_BYTES:
                del self._backlog[-len(line) :]
                self.dropped += 1
            raise

    def sync(self) -> None:
        self.append()
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def _write(self) -> None:
        with self.path.open("ab", buffering=0) as file:
            size = file.tell()
            written = 0
            try:
                while written < len(self._backlog):
                    written += file.write(self._backlog[written:])
            except OSError:
                file.truncate(size)
                raise
        self._backlog.clear()
