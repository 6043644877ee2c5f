"""Versioned JSON files, and writes that leave either the old file or the new one."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)

MAX_JSON_BYTES = 256 * 10**6


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def check_size(path: Path, limit: int, kind: str) -> None:
    size = path.stat().st_size
    if size > limit:
        raise ValueError(f"{path} has {size:,} bytes, and a {kind} may have at most {limit:,}")


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def read_versioned(
    path: Path, model: type[Model], kind: str, migrate: Callable[[Any], Any] = lambda content: content
) -> Model:
    """Read a file whose `format_version` is at most the model's default. `migrate` updates an older one."""
    check_size(path, MAX_JSON_BYTES, kind)
    known = model.model_fields["format_version"].default
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version <= known:
            return model.model_validate(migrate(content))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise ValueError(f"{path} is a damaged {kind}: {place}: {problem['msg']}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a {kind} ({type(error).__name__}: {error})") from None
    raise ValueError(f"{path} has format version {version}, and this doomcut reads up to {known}; upgrade it")
