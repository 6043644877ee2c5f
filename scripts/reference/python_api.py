"""Modules, classes and functions as Markdown. They are read and not imported, so verl is not needed."""

import shutil
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import griffe

from .tables import CHECKOUT

WIDTH = 80
"""A longer signature gets a line for each parameter."""
NO_CONSTRUCTOR = "no constructor"
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def describe(path: str, members: Sequence[str] = ()) -> str:
    try:
        thing = _package()[path.removeprefix("doomcut.")] if path != "doomcut" else _package()
    except KeyError:
        raise ValueError(f"the source has no {path}") from None
    if thing.is_module:
        return _text(thing)
    module, _, name = path.rpartition(".")
    module = module.removesuffix(f".{name}")  # its package exports it in place of a module of the same name
    return "\n\n".join(filter(None, [f"## `{name}`", *_entry(thing, f"{module}.{name}", members)]))


@cache
def _package() -> Any:
    """The folders are put together as they are installed, so that imports between them resolve."""
    folders = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    with tempfile.TemporaryDirectory() as tree:
        for package, folder in folders.items():
            target = Path(tree, *package.split("."))
            shutil.copytree(CHECKOUT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))
        return griffe.load("doomcut", search_paths=[tree], try_relative_path=False, allow_inspection=False)


def _entry(thing: Any, name: str, members: Sequence[str] = ()) -> Iterator[str]:
    if thing.is_attribute:
        yield _code(name + (f": {thing.annotation}" if thing.annotation else ""))
    elif thing.is_function:
        yield _code(_signature(name, thing))
    else:
        # A dataclass's constructor has no line of its own, and would only repeat the fields.
        constructor = thing.all_members.get("__init__")
        written = constructor is not None and constructor.lineno and NO_CONSTRUCTOR not in members
        yield _code(_signature(name, constructor) if written else f"class {name}")
    yield _text(thing)
    if thing.is_class:
        yield _text(thing.members["__init__"]) if "__init__" in thing.members else ""
        if fields := "\n".join(_fields(thing, members)):
            yield f"Attributes:\n\n{fields}"
        for member in (member for member in members if member != NO_CONSTRUCTOR):
            qualified = f"{name.rpartition('.')[2]}.{member}"
            yield f"### `{qualified}`"
            yield from _entry(thing.all_members[member], qualified)


def _signature(name: str, function: Any) -> str:
    written, starred = [], False
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and not starred:
            written.append("*")
        starred |= each.kind in (griffe.ParameterKind.keyword_only, griffe.ParameterKind.var_positional)
        text = _STARS.get(each.kind, "") + each.name + (f": {each.annotation}" if each.annotation else "")
        if each.name not in ("self", "cls"):
            written.append(text + (f" = {each.default}" if each.default and each.kind not in _STARS else ""))
    start = f"{'async ' * ('async' in function.labels)}{name}("
    end = ")" + (f" -> {function.returns}" if function.returns and function.name != "__init__" else "")
    line = start + ", ".join(written) + end
    return line if len(line) <= WIDTH else "\n".join([start, *(f"    {each}," for each in written), end])


def _fields(owner: Any, shown_apart: Sequence[str]) -> Iterator[str]:
    """A bullet for each that is declared in a class's body, and for each property that has a docstring."""
    for name, field in owner.all_members.items():
        if not field.is_attribute or name.startswith(("_", "model_config")) or name in shown_apart:
            continue
        meaning = " ".join(_text(field).split())
        if not _set_by_constructor(field) and (meaning or "property" not in field.labels):
            declared = name + f": {field.annotation}" * bool(field.annotation) + _default(field.value)
            yield f"- `{declared}`" + f": {meaning}" * bool(meaning)


def _set_by_constructor(field: Any) -> bool:
    constructor = (field.final_target if field.is_alias else field).parent.members.get("__init__")
    return bool(constructor and (constructor.lineno or 0) <= field.lineno <= (constructor.endlineno or 0))


def _default(value: Any) -> str:
    if isinstance(value, griffe.ExprCall) and str(value.function) in ("Field", "field"):
        given = {each.name: each.value for each in value.arguments if isinstance(each, griffe.ExprKeyword)}
        value = f"{given['default_factory']}()" if "default_factory" in given else given.get("default")
    return "" if value is None else f" = {value}"


def _text(thing: Any) -> str:
    return thing.docstring.value if thing.docstring else ""


def _code(text: str) -> str:
    """Marked `py`, as a block marked `python` is an example that the tests run."""
    return f"```py\n{text}\n```"
