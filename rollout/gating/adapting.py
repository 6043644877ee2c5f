"""Holds what every plugin needs to fit the gate to someone else's loop."""

import hashlib
import json
from collections.abc import Mapping
from os import PathLike
from typing import Any

from .background import Spawn
from .gate import Gate

GateSource = Gate | Mapping[str, Any] | str | PathLike[str] | None
"""A gate, the settings of a new online one, or the path of a saved one. None means `Gate()`."""


def as_gate(source: GateSource, spawn: Spawn | None = None) -> Gate:
    """Return the gate that a user's setting describes. The key `path` names a saved gate or a cascade."""
    if isinstance(source, Gate):
        return source
    if isinstance(source, str | PathLike):
        return Gate.load(source, spawn=spawn)
    if not isinstance(source, Mapping | None):
        raise TypeError(f"the gate must be a Gate, a mapping of its settings, or a path, not {source!r:.60}")
    settings = dict(source or {})
    path = settings.pop("path", None)
    return Gate.load(path, spawn=spawn, **settings) if path else Gate(spawn=spawn, **settings)


def split_success(source: GateSource, success: Any) -> tuple[GateSource, Any]:
    """Take out a trainer's setting `success`, which may stand among the gate's settings."""
    if not isinstance(source, Mapping):
        return source, success
    settings = dict(source)
    return settings, settings.pop("success", success)


def check_aim_is_training(aim: object) -> None:
    if aim == "collection":
        raise ValueError(
            'a trainer cannot use aim="collection". It stops the successes of hard tasks, and its few audits '
            "stand for hundreds of episodes each, which a clipped gradient cannot correct for. Leave aim out"
        )


def check_can_train(gate: Gate) -> None:
    check_aim_is_training(gate.settings.aim)
    if gate.settings.mode == "abort" and not gate.settings.audit_probability:  # a frozen gate allows that
        raise ValueError("training needs audit_probability above 0, since audits correct the gradient")


def task_name(prompt: object) -> str:
    """Name a task by its prompt. Equal prompts get the same name, in every process and after a resume."""
    text = json.dumps(prompt, sort_keys=True, default=_content_of)
    return f"prompt-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _content_of(value: Any) -> object:
    """Return what tells a value that JSON cannot hold from others. Its `repr` may hold an address."""
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    if hasattr(value, "tobytes"):  # an image
        value = value.tobytes()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return type(value).__name__
