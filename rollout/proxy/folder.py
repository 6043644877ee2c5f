"""## The folder

- `transcripts.jsonl` (shadow mode) and `transcripts-abort.jsonl` (`--abort`) have a line for each episode. It
  is written before the reward or the stop is answered.
- `gate/` holds the gate, saved every 30 seconds and at SIGINT, SIGTERM or SIGHUP. Pass it to another proxy's
  `--cascade` to go on with it.
- `metrics.jsonl` and `wandb/` get a point every 5 seconds, if anything has changed.

`doomcut evaluate` can read the folder while the proxy runs. It refuses logs with aborts, so if the folder has
both kinds, give it `transcripts.jsonl`.

A restart on the same folder resumes the gate and the W&B run, appends to the transcripts, and still knows the
outcomes. Episodes that were open are lost. After SIGKILL, the gate and its recall count lack the episodes
since the last save, but no transcript is lost. A second proxy on the same folder is refused.

If the gate fails, episodes run on, and rewards are still stored. If the disk fails, up to 64 MiB of
transcripts wait in memory. The gate is refitted in a second process.
"""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ...calibration.files import read_versioned, write_atomically, write_json
from ..metrics.journal import Journal
from ..storage.locking import FolderLock
from ..transcripts.files import PROXY_LOGS, PROXY_MARK
from .endings import REMEMBERED, Ending, remember
from .errors import warn_once

GATE, ENDINGS = "gate", ".endings.jsonl"
WAIT_SECONDS = 2.0
"""For the disk, before an agent is answered all the same."""


class _Mark(BaseModel):
    format_version: int = 1


class Folder:
    """Its one writer, as a context manager. A thread does the writing, so a slow disk holds up no request."""

    def __init__(self, path: Path, aborts: bool) -> None:
        self.path, self.errors, self._aborts = path, 0, aborts
        self.endings: dict[str, Ending] = {}
        self._lock = FolderLock(path, f"another proxy or run is writing to {path}; choose another --out")
        self._writer = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._lock.acquire(self._claim)
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.shutdown()
        self.attempt(self._sync)
        self._lock.release()

    @property
    def dropped(self) -> int:
        return self._transcripts.dropped

    def note(self, ending: Ending) -> None:
        self._writer.submit(self.attempt, self._endings.append, ending.line())

    def write(self, record: dict[str, Any]) -> "asyncio.Future[bool]":
        """Gives whether the record is in the file."""
        line = json.dumps(record).encode() + b"\n"
        return asyncio.wrap_future(self._writer.submit(self.attempt, self._transcripts.append, line))

    def sync(self) -> "asyncio.Future[bool]":
        return asyncio.wrap_future(self._writer.submit(self.attempt, self._sync))

    def attempt(self, write: Callable[..., object], *arguments: object) -> bool:
        try:
            write(*arguments)
        except OSError as error:
            self.errors += 1
            warn_once("Cannot write to %s (%s). Requests are passed on as before", self.path, error.strerror)
            return False
        return True

    def _sync(self) -> None:
        self._transcripts.sync()
        self._endings.sync()

    def _claim(self) -> None:
        if (mark := self.path / PROXY_MARK).exists():
            read_versioned(mark, _Mark, "proxy's mark")
        elif any(not each.name.startswith(".") for each in self.path.iterdir()):
            raise ValueError(f"{self.path} is not empty, and is not a proxy's folder; choose another --out")
        else:
            write_json(mark, _Mark().model_dump())
        shadow = Journal(self.path / PROXY_LOGS[0])
        self._transcripts = Journal(self.path / PROXY_LOGS[1]) if self._aborts else shadow
        self._endings = Journal(ledger := self.path / ENDINGS)
        try:
            with ledger.open("rb") as file:
                for line in deque(
                    file, 2 * REMEMBERED
                ):  # an episode has one at its start, and one at its end
                    remember(self.endings, Ending.read(line))
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{ledger} is damaged; delete it, which loses no transcript") from None
        write_atomically(ledger, b"".join(each.line() for each in self.endings.values()))
