"""The folder for things that are made once and kept, and how they are named and written."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def cache_folder() -> Path:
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
