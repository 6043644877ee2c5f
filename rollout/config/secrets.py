"""Keeps the keys in a job's settings out of what it stores, since people share runs and cascades."""

import glob
from fnmatch import fnmatchcase
from typing import Any

from ...calibration import Cascade
from ...envs.masking import HIDDEN, mask_settings

_FREE_FORM = (
    "env.kwargs.",
    "env.url.",
    "env.instructions.",
    "env.examples.",
    "env.reminder.",
    "engine.options.",
    "model.template_kwargs.",
    "ray.",
)
"""Only these settings may hold a key. Masking another, such as `secret_santa:Env`, could make it invalid."""


def without_secrets(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a config's content, or its conditions, with `<hidden>` for each key and password."""
    masked = {}
    for name, value in settings.items():
        if f"{prefix}{name}.".startswith(_FREE_FORM):
            masked[name] = mask_settings(value, name)
        elif isinstance(value, dict):
            masked[name] = without_secrets(value, f"{prefix}{name}.")
        else:
            masked[name] = value
    return masked


def cascade_without_secrets(cascade: Cascade) -> Cascade:
    """Earlier releases left keys in a cascade's conditions, and these must not spread to its copies."""
    conditions = without_secrets(cascade.conditions)
    if conditions == cascade.conditions:
        return cascade
    return cascade.model_copy(update={"conditions": conditions, "original_digest": cascade.digest})


def same_but_for_secrets(first: Any, second: Any) -> bool:
    """Compare two masked values. One may show a key that only an environment variable gave away."""
    if first == second:
        return True
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return all(same_but_for_secrets(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return all(map(same_but_for_secrets, first, second))
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    if first.count(HIDDEN) == second.count(HIDDEN):
        return False
    shown, hidden = sorted([first, second], key=lambda text: text.count(HIDDEN))
    return fnmatchcase(shown, glob.escape(hidden).replace(HIDDEN, "*"))
