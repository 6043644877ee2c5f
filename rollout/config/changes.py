"""Finds what has changed since a cascade or a run was made, and refuses what the user has not allowed."""

import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from .reading import config_fields, kinds_of
from .secrets import same_but_for_secrets

log = logging.getLogger(__name__)

CODE = "code"
"""Among the conditions: for each that names a user's files, their digests without comments and layout."""
_SHAPING = ("model.", "env.", "engine.", "sampling.", "limits.", "gate.every_tokens")


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Describe each change, by its key. A file with other comments and the same code has not changed."""
    same = [key for key, code in before.get(CODE, {}).items() if now.get(CODE, {}).get(key) == code]
    return {
        key: f"{key} is {now.get(key)!r}, but was {value!r}"
        for key, value in before.items()
        if key not in (CODE, *same) and not same_but_for_secrets(now.get(key), value)
    }


def check_changes(
    found: Mapping[str, str], allowed: Sequence[str], refusal: str, remedy: str, subject: str
) -> None:
    """Raise the `refusal` unless every change is allowed. The name of a mapping allows each of its keys."""
    covered = tuple(f"{name}." for name in allowed)
    refused = [key for key in found if not f"{key}.".startswith(covered)]
    if refused:
        message = f"{refusal}: {'; '.join(found[key] for key in refused)}. Undo the change, or {remedy}"
        if all(key.startswith(_SHAPING) for key in refused):
            names = ",".join([*allowed, *refused])
            message += f". If the change does not affect the episodes, set 'gate.allow_changes=[{names}]'"
        raise ValueError(message)
    if found:
        log.warning("gate.allow_changes lets %s be used, though %s", subject, "; ".join(found.values()))


def check_names(allowed: Sequence[str], conditions: Iterable[str]) -> None:
    """Check `gate.allow_changes`: a misspelt name would allow nothing, and `seed` would mix two runs."""
    settings = (key for key, _ in config_fields() if BaseModel not in kinds_of(key))
    known = sorted(key for key in {*conditions, *settings} if key.startswith(_SHAPING))
    mappings = tuple(f"{key}." for key in (*known, "model.warm_start") if kinds_of(key) & {dict, BaseModel})
    for name in allowed:
        if name not in known and not name.startswith(mappings):
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f" (did you mean {nearest[0]}?)" if nearest else ""
            raise ValueError(
                f"gate.allow_changes: {name} is not a condition that it can allow{hint}; use a name from "
                "the message that refused the cascade or the resume"
            )
