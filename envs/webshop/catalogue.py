"""A prepared catalogue. It is memory-mapped, so all the episodes on a machine share one copy."""

import json
import logging
import mmap
import re
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np

from ..cache import cache_folder, digest, drafting
from .building import ARRAYS, FORMAT_VERSION, MANIFEST, PRODUCTS, build
from .goals import Goal, GoalKind, make_goal
from .products import Product
from .search import search
from .sources import Sources, download

log = logging.getLogger(__name__)

Location = str | PathLike[str] | None

_TASK = re.compile(r"webshop_(0|[1-9][0-9]{0,17})")
_TYPES = {"U8": "u1", "U64": "<u8", "I32": "<i4", "I64": "<i8", "F32": "<f4"}


class Catalogue:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise ValueError(f"its format version is {manifest['format_version']}; upgrade doomcut")
            self._lines = _mapped(folder / PRODUCTS)
            self._arrays = _mapped_arrays(folder / ARRAYS)
            asins = self._arrays["asins"]
            self.asins = asins.view(f"S{asins.shape[1]}")[:, 0]
            self.fingerprint = f"{len(self)} products, digest {manifest['digest']}"
            if self._arrays["offsets"][-1] != len(self._lines):
                raise ValueError(f"{PRODUCTS} has changed")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"cannot open the catalogue in {folder}: {error}") from None

    def __len__(self) -> int:
        return len(self.asins)

    def product(self, row: int) -> Product:
        start, end = self._arrays["offsets"][row : row + 2].tolist()
        return Product(**json.loads(self._lines[start:end]))

    def search(self, query: str) -> list[int]:
        return search(self._arrays, self.asins, query)

    def goal_count(self, kind: GoalKind) -> int:
        return len(self._arrays[f"{kind}_order"])

    def goal_number(self, kind: GoalKind, task: str) -> int:
        count = self.goal_count(kind)
        match = _TASK.fullmatch(task)
        if not match or int(match[1]) >= count:
            known = f"webshop_0 to webshop_{count - 1}" if count else "none"
            raise ValueError(f"WebShop has no task {task!r}; this catalogue's {kind} goals are {known}")
        return int(match[1])

    def goal_rows(self, kind: GoalKind, numbers: np.ndarray) -> np.ndarray:
        """The product of each of these goals."""
        return (
            self._arrays[f"{kind}_starts"].searchsorted(self._arrays[f"{kind}_order"][numbers], "right") - 1
        )

    def goal(self, kind: GoalKind, number: int) -> Goal:
        row = int(self.goal_rows(kind, np.array(number)))
        place = self._arrays[f"{kind}_order"][number] - self._arrays[f"{kind}_starts"][row]
        return make_goal(self.product(row), kind, int(place))


def prepare(source: Location = None, out: Location = None, full: bool = False) -> Catalogue:
    """Make a catalogue from the original files in `source`, or from a download. `out` must be new."""
    folder = _resolved(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not empty; choose another --out, or remove it")
    sources = Sources.find(download(full) if source is None else _resolved(source), full)
    folder.parent.mkdir(parents=True, exist_ok=True)
    if folder.exists():
        folder.rmdir()
    return _built(sources, folder)


def open_catalogue(data_dir: Location = None) -> Catalogue:
    """Open a prepared folder, or the original files, which are then prepared once, into the cache."""
    return _open(_resolved(data_dir))


@cache
def _open(folder: Path) -> Catalogue:
    if (folder / MANIFEST).exists():
        return Catalogue(folder)
    if not folder.exists():
        raise ValueError(f"{folder} does not exist; run `doomcut prepare webshop`, or set env.data_dir")
    sources = Sources.find(folder)
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sources.paths]
    return _built(sources, cache_folder() / f"webshop-{digest([FORMAT_VERSION, stamps])}")


def _built(sources: Sources, folder: Path) -> Catalogue:
    with drafting(folder) as draft:
        if draft:
            log.info("Preparing %s into %s", sources.items, folder)
            build(sources, draft)
    return Catalogue(folder)


def _resolved(location: Location) -> Path:
    return cache_folder() / "webshop" if location is None else Path(location).expanduser().resolve()


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _mapped_arrays(path: Path) -> dict[str, np.ndarray]:
    """safetensors' own NumPy loader would copy the arrays into each process."""
    data = _mapped(path)
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.ndarray(entry["shape"], _TYPES[entry["dtype"]], data, start + entry["data_offsets"][0])
        for name, entry in json.loads(data[8:start]).items()
    }
