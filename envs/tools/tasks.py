"""A JSONL or Parquet file with a row for each task."""

import copy
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..cache import digest

Row = dict[str, Any]
Message = dict[str, Any]

_TOO_DEEP = "it is nested too deeply"


def read_tasks(path: Path) -> dict[str, Row]:
    """Return the rows by name, in the file's order. They are shared, so copy one before changing it."""
    if not path.is_file():
        raise ValueError(f"there is no file of tasks at {path}")
    return _read(path, path.stat().st_mtime_ns)


def prompt_of(row: Row) -> list[dict[str, Any]]:
    """Return the prompt as messages. Null keys are dropped, since Parquet adds them to each message."""
    prompt = row.get("prompt")
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    listed = prompt if isinstance(prompt, list) else []
    if not listed or not all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in listed):
        raise ValueError("it needs a `prompt`: a text, or a list of messages that each have a `role`")
    if not all(isinstance(each.get("content") or "", str) for each in listed):
        raise ValueError("each `content` in its `prompt` must be a text")
    if listed[-1]["role"] != "user":
        raise ValueError("its `prompt` must end with a message of the user's")
    return [
        {"content": ""} | {key: value for key, value in each.items() if value is not None} for each in listed
    ]


def with_instructions(messages: list[Message], text: str) -> list[Message]:
    """Add `text` to the system message, or make one of it. Chat templates take only one."""
    if not text:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    if messages[0]["content"]:
        text = f"{messages[0]['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *messages[1:]]


def fingerprint(row: Row) -> str:
    """The same in JSONL and in Parquet, which fills a missing value with null."""
    content = {key: value for key, value in row.items() if value is not None} | {"prompt": prompt_of(row)}
    return digest(json.dumps(content, sort_keys=True, default=str))


@lru_cache(maxsize=4)
def _read(path: Path, _changed: int) -> dict[str, Row]:
    tasks: dict[str, Row] = {}
    for place, row in _parquet_rows(path) if path.suffix.lower() == ".parquet" else _json_rows(path):
        try:
            if not isinstance(row, dict):
                raise ValueError("it is not a JSON object")
            copy.deepcopy(row)  # as each episode will, which takes more of the stack than parsing did
            content = fingerprint(row)
            name = next((str(row[key]) for key in ("id", "task") if row.get(key) is not None), content)
            json.dumps([name, row["prompt"]], ensure_ascii=False, default=str).encode()  # a lone surrogate
            if fingerprint(tasks.setdefault(name, row)) != content:
                raise ValueError(f"another task is already named {name!r}, by its column `id` or `task`")
        except ValueError as error:
            raise ValueError(f"{path}, {place}: {error}") from None
        except RecursionError:
            raise ValueError(f"{path}, {place}: {_TOO_DEEP}") from None
    if not tasks:
        raise ValueError(f"{path} holds no tasks")
    return tasks


def _json_rows(path: Path) -> Iterator[tuple[str, object]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8, or as a .parquet file") from None
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: it is not one JSON object ({error.msg})") from None
        except RecursionError:
            raise ValueError(f"{path}, line {number}: {_TOO_DEEP}") from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, object]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = pq.read_table(path).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a Parquet file, or is damaged: {error}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
