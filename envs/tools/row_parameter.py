"""Decides whether a tool's parameter `task` asks for the task's row, or is an argument like any other.

The row may hold the answer, so a tool that only happens to use the name must never get it.
"""

import inspect
import re
from collections.abc import Callable, Mapping, MutableMapping
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

TASK = "task"

_USED_AS_DICT = re.compile(r"""\btask(?:\[["']|\.(?:get|setdefault|update)\()""")


def takes_row(function: Callable[..., Any], name: str) -> bool:
    """Return whether the tool gets the row. Raise `ValueError` if it could be meant either way."""
    parameter = inspect.signature(function).parameters.get(TASK)
    if parameter is None:
        return False
    hint = get_type_hints(function).get(TASK, Any)
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds = {get_origin(member) or member for member in members} - {NoneType}
    dicts = kinds & {dict, Mapping, MutableMapping}
    if kinds == dicts:
        return True
    if kinds <= {Any, object}:
        if _USED_AS_DICT.search(_source(function)):
            return True
        if isinstance(parameter.default, str | int | float):
            return False
    elif not dicts and not any(map(is_typeddict, kinds)):
        return False
    raise ValueError(
        f"the parameter `task` of the tool {name} is ambiguous. For the task's row, write `task: dict`. For "
        "an argument that the model passes, give it a type such as `str`, or another name"
    )


def _source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""
