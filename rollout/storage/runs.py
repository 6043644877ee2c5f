"""A run's folder: its manifest, the one writer of its episodes, and what a resume may change."""

import errno
import logging
import random
import time
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel

from ...calibration.files import read_versioned, write_atomically, write_json
from ..agent.tasks import SERIES
from ..config.changes import changes, check_changes
from ..config.files import flatten
from ..config.migrations import migrate_conditions, migrate_manifest
from ..config.secrets import without_secrets
from ..gating.types import Mode
from ..types import Episode
from .locking import FolderLock
from .records import from_parquet, to_parquet
from .relabelling import check_relabelling, relabelled

log = logging.getLogger(__name__)

LABELLED = "labelled"
"""The phase of `doomcut run` that collects without aborts, and its subfolder."""
EARLIER = "earlier"
"""The subfolder for the gated collections of cascades that a resume replaced."""
_OF_A_CASCADE = ("summary.json", "cascade.json", "evaluation", "report.html", "episodes")
"""What moves there."""

PART_BYTES = 32 * 2**20
PART_SECONDS = 30.0
_RESERVE_STEP = 2**17
_FULL = (errno.ENOSPC, errno.EDQUOT)

_FREE_ON_RESUME = (
    "episodes",
    "runtime",
    "engine.step_tokens",
    "engine.gpu_memory",
    "gate.timeout",
    "gate.replicas",
    "gate.allow_changes",
    "calibration.splits",
    "env.isolation",
    "workers.",
    "ray.",
    "wandb.",
    "price.",
)
"""The settings that a resume may change, by how their names begin."""

_Settings = Annotated[dict[str, Any], AfterValidator(without_secrets)]
"""Keys are hidden on reading too, since earlier releases stored them."""


class Manifest(BaseModel, frozen=True):
    """The content of `run.json`."""

    format_version: int = 1
    phase: str
    """`collect`, or the `labelled` or `gated` part of `doomcut run`."""
    mode: Mode
    cascade: str | None = None
    """A digest of the cascade given to `collect`."""
    conditions: _Settings
    config: _Settings
    first_visit: int = 0
    """Where the labelled collection goes on, after a `run` has set a gated collection aside."""
    relabelling: bool = False
    """Set while the stored labels are being brought into line with `env.success_reward`."""

    @property
    def series(self) -> int:
        return self.first_visit // SERIES

    @property
    def success_at(self) -> float:
        return self.config["env"]["success_reward"]

    @property
    def labelled_episodes(self) -> int:
        return self.config["calibration"]["episodes"]

    @property
    def labelled_visits(self) -> range:
        """The visits of the labelled collection in this series. The gated ones follow."""
        return range(self.first_visit, self.series * SERIES + self.labelled_episodes)

    def changes_since(self, before: "Manifest") -> dict[str, str]:
        """Return the changes that a resume must heed. Conditions cover the files that settings name."""
        conditions = changes(migrate_conditions(before.conditions), self.conditions)
        return changes(before._fixed(), self._fixed()) | conditions

    def _fixed(self) -> dict[str, Any]:
        settings = {
            key: value for key, value in flatten(self.config).items() if not key.startswith(_FREE_ON_RESUME)
        }
        settings["gate.mode"] = self.mode  # the one in force; the config may leave it open
        return settings | {"phase": self.phase, "cascade": self.cascade}


def read_manifest(folder: Path) -> Manifest:
    if not (folder / "run.json").is_file():
        raise ValueError(f"{folder} is not a doomcut run: it has no run.json")
    return read_versioned(folder / "run.json", Manifest, "run manifest", migrate=migrate_manifest)


def read_episodes(folder: str | PathLike[str]) -> Iterator[Episode]:
    """Yield the episodes of a run's folder, in the order in which they finished."""
    manifest = read_manifest(Path(folder))
    for path in sorted(Path(folder, "episodes").glob("*.parquet")):
        for episode in from_parquet(path):
            yield relabelled(episode, manifest.success_at) if manifest.relabelling else episode


class RunStore:
    """The one writer of a folder, as a context manager.

    A hidden file holds as much room on the disk as the unwritten episodes need, to give up when it is full.
    """

    def __init__(self, folder: Path, manifest: Manifest, resume: bool = False) -> None:
        self.folder = folder
        self.manifest = manifest
        self._resume = resume
        self._lock = FolderLock(folder, f"another run is writing to {folder}")
        self._buffer: list[Episode] = []
        self._reserve = folder / ".reserve"
        self._bytes = 0
        self._reserved = 0
        self._parts = 0
        self._flushed = time.monotonic()

    def __enter__(self) -> Self:
        self._lock.acquire(self._claim)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._reserve.unlink(missing_ok=True)
            self.flush()
        finally:
            self._lock.release()
        if isinstance(error, OSError) and error.errno in _FULL:
            raise OSError(
                f"the disk is full ({error.strerror}). The finished episodes are in {self.folder}; "
                "make room, and pass --resume"
            ) from error

    def _claim(self) -> None:
        if not (self.folder / "run.json").exists():
            if any(not path.name.startswith(".") for path in self.folder.iterdir()):
                raise ValueError(f"{self.folder} is not empty; choose another --out")
        elif any(self.folder.rglob("*.parquet")):  # a run that stored nothing can simply be started again
            if not self._resume:
                raise ValueError(f"{self.folder} already holds a run; choose another --out, or pass --resume")
            self._go_on_from(read_manifest(self.folder))
        write_json(self.folder / "run.json", self.manifest.model_dump(mode="json"))
        (self.folder / "episodes").mkdir(exist_ok=True)
        for leftover in (self._reserve, *self.folder.glob("episodes/.part-*.tmp")):  # of a killed run
            leftover.unlink(missing_ok=True)
        parts = [int(path.stem.removeprefix("part-")) for path in self.folder.glob("episodes/part-*.parquet")]
        self._parts = max(parts, default=-1) + 1

    def _go_on_from(self, before: Manifest) -> None:
        """Nothing is touched before all is checked, and a later resume finishes what a kill cuts short."""
        now = self.manifest
        gated = before.phase == "gated"
        grown = now.labelled_episodes > before.labelled_episodes
        relabels = now.success_at != before.success_at
        found = now.changes_since(before)
        if grown or before.phase == "collect":
            found.pop("calibration.episodes", None)
        if now.cascade is None:
            found.pop("env.success_reward", None)
        allowed = now.config["gate"].get("allow_changes", [])
        remedy = "start a new run with another --out"
        check_changes(
            found, allowed, f"cannot resume {self.folder}", remedy, f"the episodes in {self.folder}"
        )
        if relabels:
            labelled = self.folder / LABELLED if gated else self.folder
            check_relabelling(read_episodes(labelled), read_manifest(labelled).success_at, now.success_at)
        if gated:
            first_visit = self._set_aside(before, outdated=grown or relabels)
            self.manifest = now.model_copy(update={"first_visit": first_visit})
        elif relabels or before.relabelling:
            log.info("Relabelling the episodes in %s, for env.success_reward=%g", self.folder, now.success_at)
            write_json(self.folder / "run.json", now.model_dump(mode="json") | {"relabelling": True})
            for path in self.folder.glob("episodes/*.parquet"):
                episodes = [relabelled(episode, now.success_at) for episode in from_parquet(path)]
                write_atomically(path, to_parquet(episodes))

    def _set_aside(self, before: Manifest, outdated: bool) -> int:
        """Move a gated collection whose cascade is to be replaced, and return the new `first_visit`."""
        aside = self.folder / EARLIER / str(before.series + 1)
        if not aside.exists() and not (outdated and any(self.folder.glob("episodes/*.parquet"))):
            return before.first_visit
        log.info("A new cascade will be calibrated, so the episodes that the old one gated move to %s", aside)
        aside.mkdir(parents=True, exist_ok=True)
        write_json(aside / "run.json", before.model_dump(mode="json"))
        for name in _OF_A_CASCADE:
            if (self.folder / name).exists():
                (self.folder / name).rename(aside / name)
        return (before.series + 1) * SERIES + before.labelled_episodes

    def append(self, episode: Episode) -> None:
        self._buffer.append(episode)
        self._bytes += _size(episode)
        lacking = self._bytes + _RESERVE_STEP - self._reserved
        if lacking > 0:
            with self._reserve.open("ab") as file:
                # Random, since some file systems store zeros in no room.
                self._reserved += file.write(random.Random(0).randbytes(lacking + _RESERVE_STEP))
        if self._bytes >= PART_BYTES or time.monotonic() - self._flushed >= PART_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            path = self.folder / "episodes" / f"part-{self._parts:06d}.parquet"
            write_atomically(path, to_parquet(self._buffer))
            # In one statement: after a Ctrl-C, the same part is written again, and never a second one.
            self._parts, self._buffer = self._parts + 1, []
        self._bytes = 0
        self._flushed = time.monotonic()


def _size(episode: Episode) -> int:
    """Estimate its bytes in memory, which are well over what it takes on disk."""
    activations = 0 if episode.activations is None else episode.activations.nbytes
    return 1024 + 64 * len(episode.token_ids) + activations
