"""Writes the proxy's folder: its transcripts, and the outcomes that a restarted proxy must still know."""

import asyncio
import json
import stat
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from ...calibration.files import read_versioned, write_atomically, write_json
from ..gating import Outcome
from ..metrics.journal import Journal
from ..storage.locking import FolderLock
from ..transcripts.files import PROXY_LOGS, PROXY_MARK
from .errors import warn_once, without_text

GATE = "gate"
METRICS = "metrics.jsonl"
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
    loss: str = "it was idle for over --lost-after, or the proxy restarted"
    """Why it has no outcome, if it has none."""
    task: str = ""
    attempt: str = ""
    opening: str = ""
    """For a lost episode whose later requests may look like first ones, the fingerprint of its first."""
    stored: bool = True
    """It is False until the transcript is in its file."""
    dropped: bool = False
    """Whether the transcript will never be written, since too many were waiting for the disk."""

    def free_name(self) -> None:
        """The agent has asked for the outcome, so its next first request begins another episode."""
        self.collected = True
        self.opening = ""

    def line(self) -> bytes:
        fields = {
            "episode": self.episode,
            "examples": self.examples,
            "stop": self.stop,
            "outcome": vars(self.outcome) if self.outcome else None,
            "task": self.task,
            "attempt": self.attempt,
            "opening": self.opening,
        }
        return _line(fields)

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
        self._unstored: list[Ending] = []
        """The episodes whose transcripts wait for the disk. Only the writer's thread changes it."""
        self._unsaved: dict[str, str] = {}
        """For each thing whose last write failed, this holds the system's reason."""

    def __enter__(self) -> Self:
        self._lock.acquire(self._claim)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Raises `OSError` if anything is left unwritten, so that the command fails."""
        self._writer.shutdown()
        self._sync()
        self._lock.release()
        problems = [f"{what} ({reason})" for what, reason in self._unsaved.items()]
        missing = len(self._unstored) + self.dropped
        if kind is None and (problems or missing):
            lost = (
                f"{missing:,} of the episodes' transcripts are lost" if missing else "No transcript is lost"
            )
            raise OSError(f"could not write {', '.join(problems) or 'everything'} to {self.path}. {lost}")

    @property
    def dropped(self) -> int:
        return self._transcripts.dropped

    def remember(self, ending: Ending) -> None:
        self.endings.pop(ending.episode, None)  # a name that is used again moves to the end
        self.endings[ending.episode] = ending
        if len(self.endings) > REMEMBERED_EPISODES:
            del self.endings[next(iter(self.endings))]

    def write_start(self, ending: Ending) -> None:
        """Note that an episode has begun, so that a restarted proxy knows it to be lost."""
        self._writer.submit(self.attempt, "the outcomes", self._endings.append, ending.line())

    def write_end(self, ending: Ending, transcript: dict[str, Any]) -> "asyncio.Future[None]":
        """Remember an ending, and write its transcript. After the future, `ending.stored` has the result."""
        ending.stored = False
        self.remember(ending)
        return asyncio.wrap_future(self._writer.submit(self._write_end, ending, _line(transcript)))

    def sync(self) -> "asyncio.Future[None]":
        """Write whatever an earlier failure of the disk left waiting, and have the system flush it."""
        return asyncio.wrap_future(self._writer.submit(self._sync))

    def attempt(self, what: str, write: Callable[..., object], *arguments: object) -> bool:
        """Return whether a write worked. One that fails is counted, and stops nothing."""
        try:
            write(*arguments)
        except Exception as error:
            reason = getattr(error, "strerror", None) or without_text(error)
            self.errors += 1
            self._unsaved[what] = reason
            warn_once("Cannot write %s to %s (%s). Requests are passed on as before", what, self.path, reason)
            return False
        self._unsaved.pop(what, None)
        return True

    def _write_end(self, ending: Ending, line: bytes) -> None:
        dropped = self.dropped
        written = self.attempt("the transcripts", self._transcripts.append, line)
        if self.dropped > dropped:
            ending.dropped = True
        else:
            self._unstored.append(ending)
        if written:
            self._confirm_stored()

    def _sync(self) -> None:
        if self.attempt("the transcripts", self._transcripts.sync):
            self._confirm_stored()
        self.attempt("the outcomes", self._endings.sync)

    def _confirm_stored(self) -> None:
        """An outcome is written only after its transcript, so a restarted proxy vouches for no other."""
        for ending in self._unstored:
            if self.endings.get(ending.episode) is ending:  # or else its name has begun another episode
                self.attempt("the outcomes", self._endings.append, ending.line())
            ending.stored = True
        self._unstored = []

    def _claim(self) -> None:
        mark = self.path / PROXY_MARK
        if mark.exists():
            read_versioned(mark, _Mark, "proxy's mark")
        elif any(not each.name.startswith(".") for each in self.path.iterdir()):
            raise ValueError(f"{self.path} is not empty, and is not a proxy's folder; choose another --out")
        else:
            write_json(mark, _Mark().model_dump())
        _keep_private(self.path)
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
        # The folder may be from a release that left its files open to all.
        for name in (*PROXY_LOGS, PROXY_MARK, ENDINGS, METRICS, GATE):
            _keep_private(self.path / name)
        for file in (self.path / GATE).glob("*"):
            _keep_private(file)


def _keep_private(path: Path) -> None:
    """Take away all access but the owner's. Transcripts hold whatever the agent's tools printed."""
    try:
        with suppress(FileNotFoundError):
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))
    except OSError as error:  # some mounted stores have no modes
        warn_once("Cannot make the proxy's files private (%s), so others may read them", error.strerror)


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"
