"""A run's folder: `run.json`, and episodes streamed to `episodes/*.parquet`."""

import time
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel

from ..calibration.files import read_versioned, write_atomically, write_json
from .config_files import flatten
from .records import from_parquet, to_parquet
from .types import Episode, Mode

PART_BYTES = 32 * 2**20
PART_SECONDS = 30.0

_FREE_ON_RESUME = (
    *("episodes", "engine.step_tokens", "engine.gpu_memory", "gate.timeout", "gate.replicas"),
    *("calibration.splits", "workers.", "ray.", "wandb.", "price."),
)


class Manifest(BaseModel, frozen=True):
    format_version: int = 1
    phase: str
    """`collect`, or the `labelled` or `gated` part of `doomcut run`."""
    mode: Mode
    cascade: str | None = None
    """A digest of the cascade given to `collect`."""
    conditions: dict[str, Any]
    config: dict[str, Any]

    def fixed(self) -> dict[str, Any]:
        """What a resumed run must not change."""
        settings = {
            key: value for key, value in flatten(self.config).items() if not key.startswith(_FREE_ON_RESUME)
        }
        return self.conditions | settings | {"phase": self.phase, "mode": self.mode, "cascade": self.cascade}


def read_manifest(folder: Path) -> Manifest:
    if not (folder / "run.json").is_file():
        raise ValueError(f"{folder} is not a doomcut run: it has no run.json")
    return read_versioned(folder / "run.json", Manifest, "run manifest")


def read_episodes(folder: str | PathLike[str]) -> Iterator[Episode]:
    """A run's episodes, in the order in which they finished, one file at a time."""
    read_manifest(Path(folder))
    for path in sorted(Path(folder, "episodes").glob("*.parquet")):
        yield from from_parquet(path)


class RunStore:
    """The one writer of a folder, as a context manager."""

    def __init__(self, folder: Path, manifest: Manifest, resume: bool = False) -> None:
        self.folder, self.manifest, self._resume = folder, manifest, resume
        self._lock = FileLock(folder / ".lock", blocking=False)
        self._buffer: list[Episode] = []
        self._bytes = self._parts = 0
        self._flushed = time.monotonic()

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"another run is writing to {self.folder}") from None
        try:
            self._claim()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.flush()
        finally:
            self._lock.release()

    def _claim(self) -> None:
        if not (self.folder / "run.json").exists():
            if any(not path.name.startswith(".") for path in self.folder.iterdir()):
                raise ValueError(f"{self.folder} is not empty; choose another --out")
        elif any(self.folder.rglob("*.parquet")):  # a run that stored nothing can simply be started again
            if not self._resume:
                raise ValueError(f"{self.folder} already holds a run; choose another --out, or pass --resume")
            before, now = read_manifest(self.folder).fixed(), self.manifest.fixed()
            if changed := [key for key in before if before[key] != now.get(key)]:
                changes = "; ".join(f"{key} is {now.get(key)!r}, but was {before[key]!r}" for key in changed)
                raise ValueError(f"cannot resume {self.folder}: {changes}")
        write_json(self.folder / "run.json", self.manifest.model_dump(mode="json"))
        (self.folder / "episodes").mkdir(exist_ok=True)
        self._parts = max(
            (int(path.stem[5:]) + 1 for path in self.folder.glob("episodes/part-*.parquet")), default=0
        )

    def append(self, episode: Episode) -> None:
        self._buffer.append(episode)
        self._bytes += 64 * len(episode.token_ids) + (
            0 if episode.activations is None else episode.activations.nbytes
        )
        if self._bytes >= PART_BYTES or time.monotonic() - self._flushed >= PART_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            write_atomically(
                self.folder / "episodes" / f"part-{self._parts:06d}.parquet", to_parquet(self._buffer)
            )
            self._parts += 1
        self._buffer, self._bytes, self._flushed = [], 0, time.monotonic()
