"""The folder for things that are made once and kept, and how they are named and written."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

_BLOCKS = 256
_BLOCK_BYTES = 4096


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def sampled_digest(paths: Iterable[Path]) -> str:
    """Hash blocks that are spread evenly through each file: a checkpoint may be hundreds of GB."""
    hashed = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(offset)
                hashed.update(file.read(_BLOCK_BYTES))
    return hashed.hexdigest()[:12]


def cache_folder() -> Path:
    import platformdirs  # the light install lacks it

    folder = Path(os.environ.get("DOOMCUT_CACHE") or platformdirs.user_cache_path("doomcut")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def drafting(folder: Path) -> Iterator[Path | None]:
    """A place to fill, which then becomes `folder` at once; None if that exists. One process drafts it."""
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = None if folder.exists() else Path(scratch, "draft")
        if draft:
            draft.mkdir()
        yield draft
        if draft:
            draft.rename(folder)
