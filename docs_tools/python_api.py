"""Writes a class or a function as Markdown. The source is read and not imported, so verl is not needed."""

import shutil
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import griffe

from . import CHECKOUT

WIDTH = 80
"""A longer signature gets a line for each parameter."""

_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def describe(path: str, *names: str) -> str:
    """Return a section with the signature and docstring of `path`, and a subsection for each named member.

    A class's attributes are listed if they have a docstring. `-name` leaves one out, and `-__init__` leaves
    out the constructor.
    """
    members = [name for name in names if not name.startswith("-")]
    hidden = [name.removeprefix("-") for name in names if name.startswith("-")]
    show_constructor = "__init__" not in hidden
    try:
        thing = _package()[path.removeprefix("doomcut.")]
    except KeyError:
        raise ValueError(f"the source has no {path}") from None
    module, _, name = path.rpartition(".")
    # A package may export a function in place of the module of the same name.
    module = module.removesuffix(f".{name}")

    blocks = [f"## `{name}`", _declaration(thing, f"{module}.{name}", show_constructor), _docstring(thing)]
    if thing.is_class:
        if show_constructor and "__init__" in thing.members:
            blocks.append(_docstring(thing.members["__init__"]))
        fields = "\n".join(_fields(thing, left_out=members + hidden))
        if fields:
            blocks.append(f"Attributes:\n\n{fields}")
    for member in members:
        blocks.append(f"### `{name}.{member}`")
        blocks.append(_declaration(thing.all_members[member], f"{name}.{member}"))
        blocks.append(_docstring(thing.all_members[member]))
    return "\n\n".join(block for block in blocks if block)


@cache
def _package() -> Any:
    """Load the folders as they are installed, so that imports between them resolve."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    with tempfile.TemporaryDirectory() as tree:
        for package, folder in project["tool"]["setuptools"]["package-dir"].items():
            target = Path(tree) / package.replace(".", "/")
            shutil.copytree(CHECKOUT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))
        return griffe.load("doomcut", search_paths=[tree], try_relative_path=False, allow_inspection=False)


def _declaration(thing: Any, name: str, show_constructor: bool = True) -> str:
    if thing.is_attribute:
        text = _annotated(name, thing.annotation)
    elif thing.is_function:
        text = _signature(name, thing)
    elif show_constructor and _has_written_constructor(thing):
        text = _signature(name, thing.all_members["__init__"])
    else:
        text = f"class {name}"
    # The block is marked `py`, because a block marked `python` is an example that the tests run.
    return f"```py\n{text}\n```"


def _has_written_constructor(owner: Any) -> bool:
    """A dataclass's constructor has no line of its own, and would only repeat the fields."""
    constructor = owner.all_members.get("__init__")
    return constructor is not None and bool(constructor.lineno)


def _signature(name: str, function: Any) -> str:
    start = f"async {name}(" if "async" in function.labels else f"{name}("
    end = ")"
    if function.returns and function.name != "__init__":
        end = f") -> {function.returns}"
    parameters = list(_parameters(function))
    line = start + ", ".join(parameters) + end
    if len(line) <= WIDTH:
        return line
    rows = "".join(f"    {parameter},\n" for parameter in parameters)
    return f"{start}\n{rows}{end}"


def _parameters(function: Any) -> Iterator[str]:
    after_star = False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and not after_star:
            yield "*"
            after_star = True
        if parameter.kind in _STARS:
            yield _annotated(_STARS[parameter.kind] + parameter.name, parameter.annotation)
            after_star = True
        else:
            yield _annotated(parameter.name, parameter.annotation) + _default(parameter.default)


def _fields(owner: Any, left_out: Sequence[str]) -> Iterator[str]:
    """Yield a bullet for each field or property with a docstring that a class's body declares."""
    for name, field in owner.all_members.items():
        if not field.is_attribute or name.startswith("_") or name in left_out:
            continue
        meaning = " ".join(_docstring(field).split())
        if meaning and not _set_by_constructor(field):
            declared = _annotated(name, field.annotation) + _default(field.value)
            yield f"- `{declared}`: {meaning}"


def _set_by_constructor(field: Any) -> bool:
    target = field.final_target if field.is_alias else field
    constructor = target.parent.members.get("__init__")
    if constructor is None or not constructor.lineno:
        return False
    return constructor.lineno <= field.lineno <= constructor.endlineno


def _annotated(name: str, annotation: Any) -> str:
    return f"{name}: {annotation}" if annotation else name


def _default(value: Any) -> str:
    if isinstance(value, griffe.ExprCall) and str(value.function) in ("Field", "field"):
        given = {each.name: each.value for each in value.arguments if isinstance(each, griffe.ExprKeyword)}
        value = f"{given['default_factory']}()" if "default_factory" in given else given.get("default")
    return "" if value is None else f" = {value}"


def _docstring(thing: Any) -> str:
    return thing.docstring.value if thing.docstring else ""
