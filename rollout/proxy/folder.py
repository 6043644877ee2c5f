"""Writes the proxy's folder: its transcripts, and the outcomes that a restarted proxy must still know."""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ...calibration.files import read_versioned, write_atomically, write_json
from ..gating import Outcome
from ..metrics.journal import Journal
from ..storage.locking import FolderLock
from ..transcripts.files import PROXY_LOGS, PROXY_MARK
from .errors import warn_once

GATE = "gate"
ENDINGS = ".endings.jsonl"
REMEMBERED_EPISODES = 2**15
"""The outcomes of this many of the latest episodes can still be asked for."""


@dataclass
class Ending:
    """What is remembered of an episode once its messages are gone."""

    episode: str
    examples: int
    """The number of assistant messages in its first request."""
    outcome: Outcome | None = None
    """It is None if the episode was lost."""
    stop: str = ""
    """The gate's reason, if it aborted the episode."""
    collected: bool = True
    """It is False from an abort until the agent asks for the outcome. The name is not free before that."""

    def line(self) -> bytes:
        outcome = vars(self.outcome) if self.outcome else None
        return _line(
            {"episode": self.episode, "examples": self.examples, "stop": self.stop, "outcome": outcome}
        )

    @classmethod
    def read(cls, line: bytes) -> Self:
        fields = json.loads(line)
        if fields["outcome"]:
            fields["outcome"] = Outcome(**fields["outcome"])
        return cls(**fields)


class _Mark(BaseModel):
    format_version: int = 1


class Folder:
    """The folder's one writer, as a context manager. A thread writes, so a slow disk holds up no request."""

    def __init__(self, path: Path, aborts: bool) -> None:
        self.path = path
        self.errors = 0
        self.endings: dict[str, Ending] = {}
        self._aborts = aborts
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

    def remember(self, ending: Ending) -> None:
        self.endings.pop(ending.episode, None)  # a name that is used again moves to the end
        self.endings[ending.episode] = ending
        if len(self.endings) > REMEMBERED_EPISODES:
            del self.endings[next(iter(self.endings))]

    def write_ending(self, ending: Ending) -> None:
        self._writer.submit(self.attempt, self._endings.append, ending.line())

    def write_transcript(self, transcript: dict[str, Any]) -> "asyncio.Future[bool]":
        """The future tells whether the transcript is in the file."""
        written = self._writer.submit(self.attempt, self._transcripts.append, _line(transcript))
        return asyncio.wrap_future(written)

    def sync(self) -> "asyncio.Future[bool]":
        return asyncio.wrap_future(self._writer.submit(self.attempt, self._sync))

    def attempt(self, write: Callable[..., object], *arguments: object) -> bool:
        """Return whether a write worked. A disk that fails is counted, and stops nothing."""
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
        mark = self.path / PROXY_MARK
        if mark.exists():
            read_versioned(mark, _Mark, "proxy's mark")
        elif any(not each.name.startswith(".") for each in self.path.iterdir()):
            raise ValueError(f"{self.path} is not empty, and is not a proxy's folder; choose another --out")
        else:
            write_json(mark, _Mark().model_dump())
        # Opening a journal mends a last line that a kill cut short, so the shadow one is opened in any mode.
        self._transcripts = Journal(self.path / PROXY_LOGS[0])
        if self._aborts:
            self._transcripts = Journal(self.path / PROXY_LOGS[1])
        path = self.path / ENDINGS
        self._endings = Journal(path)
        try:
            with path.open("rb") as file:
                # An episode has one line from its start, and one from its end.
                for line in deque(file, maxlen=2 * REMEMBERED_EPISODES):
                    self.remember(Ending.read(line))
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path} is damaged; delete it, which loses no transcript") from None
        write_atomically(path, b"".join(ending.line() for ending in self.endings.values()))


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"
