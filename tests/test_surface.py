"""surface.txt pins what the README and docs/ name, which programs may rely on. Run this file to rewrite it.

A line that goes or changes breaks such a program, and needs an upgrade step in CHANGELOG.md.
"""

import dataclasses
import enum
import inspect
import pkgutil
import re
from pathlib import Path

import typer
from pydantic import BaseModel

import doomcut
from doomcut.rollout.config.files import config_fields, shipped_configs
from doomcut.rollout.metrics.keys import KEYS
from doomcut.rollout.storage.records import SCHEMA
from doomcut.scripts.cli import app

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "contributing.md")

# Such a region of the reference describes one class or function.
REGION = re.compile(r"<!-- generated: (api\S*) doomcut\.(\S+)(.*?)<!-- end generated -->", re.DOTALL)


def signature(name, function):
    """Yields facts that stay true when an optional parameter is added at the end."""
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{name}({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.name in required:
            continue
        place = "*" if parameter.kind == parameter.KEYWORD_ONLY else position
        line = f"{name} {place}:{parameter.name}"
        if isinstance(parameter.default, str | int | float | None):
            line += f"={parameter.default!r}"
        yield line


def members(name, owner, region):
    """Yields the members of a class that its own region lists, or that any page spells with the class."""
    fields = set(getattr(owner, "model_fields", ()))
    for base in owner.__mro__:
        fields.update(inspect.get_annotations(base))
    for member in fields.union(dir(owner)):
        listed = re.search(rf"^- `{member}\b", region, re.MULTILINE)
        spelt = re.search(rf"(?<![\w/-])(?i:{owner.__name__})\.{member}\b", MANUAL)
        # pydantic's own methods are not ours to pin, and "cascade.json" would pass for one.
        if member.startswith("_") or hasattr(BaseModel, member) or not (listed or spelt):
            continue
        value = getattr(owner, member, None)
        if inspect.isroutine(value):
            yield from signature(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def python_names():
    for kind, name, region in REGION.findall(MANUAL):
        thing = pkgutil.resolve_name(f"doomcut.{name}")
        if inspect.ismodule(thing):  # a package exports a function in place of the module of the same name
            thing = getattr(thing, name.rpartition(".")[2])
        if isinstance(thing, enum.EnumType):
            yield from (f"{name}.{member.name}={member.value}" for member in thing)
        elif inspect.isclass(thing):
            yield from members(name, thing, region)
            is_record = dataclasses.is_dataclass(thing) or hasattr(thing, "model_fields")
            if kind == "api" and not is_record:
                yield from signature(name, thing.__init__)
        else:
            yield from signature(name, thing)
    for module, names in re.findall(r"from (doomcut[\w.]*) import ([\w, ]+)", MANUAL):
        for name in re.findall(r"\w+", names):
            pkgutil.resolve_name(f"{module}:{name}")
            yield f"from {module} import {name}"


def commands(name, command):
    yield name
    for parameter in command.params:
        if not getattr(parameter, "hidden", False):
            yield from (f"{name} {spelling}" for spelling in parameter.opts)
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", child)


def named(kind, words):
    """Yields a line for each of the words that a page shows as code."""
    return (f"{kind} {word}" for word in words if f"`{word}`" in MANUAL)


def surface():
    return {
        *python_names(),
        *commands("command doomcut", typer.main.get_command(app)),
        *named("config", shipped_configs()),
        *named("setting", [key for key, _ in config_fields()]),
        *named("column", SCHEMA.names),
        *named("gate metric", doomcut.Gate().metrics()),
        *named("metric", [key for section in KEYS.values() for keys in section for key in keys.split(", ")]),
    }


def test_what_the_manual_names_is_pinned_and_has_not_changed():
    pinned = set(PINNED.read_text().splitlines())
    now = surface()
    assert sorted(pinned - now) == [], "give these an upgrade step, and then run tests/test_surface.py"
    assert sorted(now - pinned) == [], "run tests/test_surface.py to pin these"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface())))
