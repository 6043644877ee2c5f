"""Looks up the fields of a log's record, and reads their values as ids, rewards and text."""

import ast
import hashlib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ...calibration.csv_header import folded
from .limits import check_structure, parse_json

MISSING: Any = object()
"""A field that is not there, as opposed to one that is null."""

MESSAGES = {"messages": "chat messages", "conversations": "conversations", "traj": "tau-bench"}
"""Fields that can mean nothing else, so that anything but messages in them is damage."""
IDS = ("task_id", "instance_id", "example_id", "item_id", "problem_id", "question_id", "prompt_id")
NAMES = ("task", "task_name", "outcome.task")
"""Unlike an id, such a field may name the whole benchmark."""
TASKS = (*IDS, *NAMES, "info.task_id", "info.instance_id", "metadata.task_id", "extra_info.index")
STEPS = ("global_step", "training_step", "train_step", "step")
GROUPS = ("group", "group_id", "visit", "step", "global_step")
REWARDS = (
    "doomcut_reward",
    "reward",
    "final_reward",
    "total_reward",
    "outcome.reward",
    "info.reward",
    "reward_info.reward",
    "metadata.reward",
    "score",
    "success",
    "resolved",
    "passed",
    "correct",
    "is_correct",
)
_MOST_LITERALS = 500_000
"""Python's parser takes about a kilobyte for each value, so a longer literal stays text."""
_WORDS = {
    **dict.fromkeys(["true", "yes", "pass", "passed", "success"], 1.0),
    **dict.fromkeys(["false", "no", "fail", "failed", "failure"], 0.0),
    **dict.fromkeys(["", "none", "null", "na", "n/a"], math.nan),
}


class Record:
    """Top-level names match whatever their case and separators, since spreadsheets change those."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self._folded = {folded(name): value for name, value in fields.items()}

    def get(self, path: str, default: Any = None) -> Any:
        """Return the value at a dotted path, which may pass through lists and through JSON in a string."""
        value = self.fields.get(path, self._folded.get(folded(path), MISSING))
        if value is not MISSING:
            return value
        head, *rest = path.split(".")
        value = self._folded.get(folded(head), MISSING)
        for key in rest:
            value = decoded(value)
            if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
                value = value[int(key)]
            else:
                value = value.get(key, MISSING) if isinstance(value, dict) else MISSING
        return default if value is MISSING else value

    def add(self, fields: dict[str, Any]) -> None:
        self.fields = self.fields | fields
        self._folded |= {folded(name): value for name, value in fields.items()}

    def has(self, path: str) -> bool:
        return self.get(path, MISSING) is not MISSING

    def first(self, paths: Iterable[str]) -> str | None:
        return next(filter(self.has, paths), None)

    def lacks(self, path: str) -> str:
        parent = path.rpartition(".")[0]
        inner = decoded(self.get(parent)) if parent else None
        names = [f"{parent}.{name}" for name in inner] if isinstance(inner, dict) else self.fields
        return f"no field is named {path!r}; the fields are {listed(map(repr, names), 30)}"

    def need_id(self, path: str) -> str:
        if not self.has(path):
            raise ValueError(self.lacks(path))
        name = as_id(self.get(path))
        if not name:
            raise ValueError(f"{path!r} is empty")
        return name


def decoded(value: Any) -> Any:
    """The list or dict that a string holds as JSON, or as pandas writes one to a CSV; else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return parse_json(value)
        if value.count(",") <= _MOST_LITERALS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
    return value


def as_list(value: Any, field: str) -> list[Any]:
    items = decoded(value)
    if not isinstance(items, list):
        if isinstance(value, str):
            check_structure(value)  # A limit may be why it stayed text.
        raise ValueError(f"{field!r} must be a list of messages, or one as valid JSON, not {value!r:.60}")
    return items


def is_null(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    """Text that can be written as UTF-8: half of a surrogate pair becomes a question mark."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_id(value: Any) -> str:
    """One spelling for 7, 7.0, "7" and "7.0", and an empty one for null. "007" and "1.10" stay."""
    if isinstance(value, list | dict):
        return digest(value)
    text = "" if is_null(value) else as_text(str(value)).strip()
    return text[:-2] if re.fullmatch(r"(0|-?[1-9]\d*)\.0", text) else text


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def as_reward(value: Any, field: str) -> float | None:
    number = math.nan if value is None else value
    if isinstance(value, str):
        word = value.strip().lower()
        # A comma is a decimal point, unless it could be a separator of thousands.
        number = word if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", word) else word.replace(",", ".")
        number = _WORDS.get(word, number)
    with suppress(TypeError, ValueError, OverflowError):
        reward = float(number)
        if not math.isinf(reward):
            return None if math.isnan(reward) else reward
    raise ValueError(f"the reward in {field!r} must be one finite number, true or false, not {value!r:.60}")


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "yes", "1", "1.0")


def listed(names: Iterable[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most:,} more" if distinct[most:] else "")
