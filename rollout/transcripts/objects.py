"""Reads the objects of any client library as the dicts, lists and JSON that they stand for.

No library is imported. An object is opened one level at a time, so what is never read is never copied.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from .fields import as_text

Fields = Mapping[str, Any]


def fields_of(value: Any) -> Fields:
    """Return the fields of a dict or of an object. Anything else has none."""
    if isinstance(value, dict):
        return value
    if value is None or isinstance(value, str | list):
        return {}
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return value._asdict()
    if hasattr(value, "__dict__"):
        # pydantic keeps a server's own fields, such as `reasoning_content`, apart from the declared ones.
        return {**vars(value), **(getattr(value, "model_extra", None) or {})}
    return {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}


def is_list(value: Any) -> bool:
    if isinstance(value, list):
        return True
    if isinstance(value, str | dict | bytes) or hasattr(value, "_asdict"):
        return False
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def first_given(fields: Fields, keys: tuple[str, ...], default: Any = None) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return default


def given_keys(fields: Fields) -> set[str]:
    """Clients and Parquet files fill in None for every field that could have been there."""
    return {key for key, value in fields.items() if value is not None}


def name_of(value: Any) -> str:
    """Return a role or a type, which some libraries keep in an enum. It is empty if it is not text."""
    name = value.value if isinstance(value, Enum) else value
    return name if isinstance(name, str) else ""


def json_text(value: Any) -> str:
    """Return a structure as its JSON, and anything else as it prints."""
    if not isinstance(value, str | dict | list | int | float):
        value = _for_json(value)
    if isinstance(value, str):
        return as_text(value)
    try:
        return as_text(json.dumps(value, ensure_ascii=False, default=_for_json))
    except (TypeError, ValueError):  # JSON allows neither a tuple as a key, nor a structure inside itself
        return as_text(str(value))
    except RecursionError:
        raise ValueError("is nested too deeply to be read") from None


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if is_list(value) or isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, Mapping | SimpleNamespace | tuple) or dataclasses.is_dataclass(value):
        return dict(fields_of(value))
    return str(value)
