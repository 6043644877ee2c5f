"""A model's folder on the driver, brought to workers that may not share its file system."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ...envs.cache import drafting

PIECE_BYTES = 256 * 2**20
_BLOCKS, _BLOCK_BYTES = 256, 4096
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*.json", "*.jinja", "*.model", "*.txt", "*.py")
"""Not the optimiser's state, which a trainer's checkpoint holds too."""


def sampled_digest(paths: Iterable[Path]) -> str:
    """From blocks spread evenly through each file, since a checkpoint may be hundreds of GB."""
    hashed = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(offset)
                hashed.update(file.read(_BLOCK_BYTES))
    return hashed.hexdigest()[:12]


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
