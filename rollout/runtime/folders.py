"""A model's folder on the driver, brought to workers that may not share its file system."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ...envs.cache import drafting, sampled_digest

PIECE_BYTES = 256 * 2**20
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*.json", "*.jinja", "*.model", "*.txt", "*.py")
"""Not the optimiser's state, which a trainer's checkpoint holds too."""


@dataclass(frozen=True)
class Folder:
    path: str
    names: tuple[str, ...]
    digest: str
    parcel: Any = None
    """Its files in Ray's object store, if some worker does not see them at `path`."""

    @classmethod
    def at(cls, path: Path) -> Self:
        files = sorted({file for pattern in _MODEL_FILES for file in path.glob(pattern)})
        return cls(str(path.resolve()), tuple(file.name for file in files), sampled_digest(files))

    def is_here(self) -> bool:
        try:
            return sampled_digest(Path(self.path, name) for name in self.names) == self.digest
        except OSError:
            return False

    def packed(self) -> Self:
        import ray

        def pieces(name: str) -> list[Any]:
            with Path(self.path, name).open("rb") as file:
                return [ray.put(piece) for piece in iter(lambda: file.read(PIECE_BYTES), b"")]

        return replace(self, parcel=ray.put({name: pieces(name) for name in self.names}))

    @contextmanager
    def borrowed(self, key: str) -> Iterator[str]:
        """Its path on this machine for a while. Workers that borrow it under one `key` share one copy."""
        if self.parcel is None:
            yield self.fetch(Path())
            return
        with _shared_store() as store:
            (store / key).mkdir(exist_ok=True)
            yield self.fetch(store / key)

    def fetch(self, store: Path) -> str:
        """Its path on this machine: its own, or else that of a copy kept in `store`."""
        if self.is_here():
            return self.path
        if self.parcel is None:
            raise RuntimeError(f"{self.path} has changed, or is not on this worker's machine")
        import ray

        copy = store / f"copy-{self.digest}"
        with drafting(copy) as draft:
            if draft:
                parcel: Any = ray.get(self.parcel)
                for name, pieces in parcel.items():
                    with (draft / name).open("wb") as file:
                        file.writelines(map(ray.get, pieces))  # pyright: ignore[reportArgumentType]
        return str(copy)


@contextmanager
def _shared_store() -> Iterator[Path]:
    """A folder for this user's workers. The last to leave empties it, also of what a killed one left."""
    import fcntl

    store = Path(tempfile.gettempdir(), f"doomcut-updates-{os.getuid()}")
    store.mkdir(mode=0o700, exist_ok=True)
    if store.lstat().st_uid != os.getuid():
        raise RuntimeError(f"{store} belongs to another user; set TMPDIR to a folder of your own")
    with (store / "users").open("a+") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        try:
            yield store
        finally:
            fcntl.flock(users, fcntl.LOCK_UN)
            with suppress(BlockingIOError):
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for copy in filter(Path.is_dir, store.iterdir()):
                    shutil.rmtree(copy)
