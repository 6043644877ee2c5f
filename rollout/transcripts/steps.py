"""Finds the training step in which a logged episode ran, from its fields or from its file's name."""

import re
from pathlib import Path
from typing import NamedTuple

from .fields import STEPS, Record, as_id
from .files import plain_name
from .formats import TRL, Found

_PREFIX = re.compile(r"(?:global[ _-]?)?(?:step|iteration|iter)[ _-]?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[,.\s]\d{3})+")
_STEP_FOLDER = re.compile(r".*/(?:global_)?step_(\d{1,18})/(?:[^/]+/){0,2}[^/]+")
_STEP_FILE = re.compile(r"(?:.*[_-])?step[_-]?(\d{1,18})(?:[_-].*)?")
_TRAINERS_FILES = {"verl": re.compile(r"(\d{1,18})"), TRL: re.compile(r"completions_(\d{1,18})")}
"""In other logs, a number in a file's name is as often a shard's or a task's."""


class Step(NamedTuple):
    number: int
    origin: str
    """Where it was found, for a person."""


def step_of(record: Record, found: Found, file: Path, group_field: str | None) -> Step | None:
    """`group_field` is the one that the user has named. It may hold the step under any name."""
    for field in filter(None, [*found.steps, *STEPS, group_field]):
        number = _whole_number(as_id(record.get(field)))
        if number is not None:
            return Step(number, repr(field))
    in_folder = _STEP_FOLDER.fullmatch(file.as_posix())
    if in_folder:
        return Step(int(in_folder[1]), "a step's folder")
    stem = plain_name(file).stem
    in_name = _TRAINERS_FILES.get(found.format, _STEP_FILE).fullmatch(stem) or _STEP_FILE.fullmatch(stem)
    return Step(int(in_name[1]), "a step's file") if in_name else None


def _whole_number(text: str) -> int | None:
    """A step has no fraction, so a mark before three digits is a spreadsheet's separator of thousands."""
    text = _PREFIX.sub("", text, count=1)
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if number.is_integer() and 0 <= number < 2**53 else None
