"""A folder has one writer at a time, be it a run or a proxy."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout


class FolderLock:
    def __init__(self, folder: Path, refusal: str) -> None:
        """`refusal` is what a second writer is told."""
        self._folder = folder
        self._refusal = refusal
        self._lock = FileLock(folder / ".lock", blocking=False)

    def acquire(self, claim: Callable[[], None]) -> None:
        """Take the lock, and call `claim` to check and prepare the folder. If that raises, let go again."""
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(self._refusal) from None
        try:
            claim()
        except BaseException:
            self._lock.release()
            raise

    def release(self) -> None:
        self._lock.release()
