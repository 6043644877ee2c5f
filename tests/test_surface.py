"""What programs may rely on. Run this file to add new names to surface.txt; never remove a line."""

import enum
import inspect
from importlib import import_module
from pathlib import Path

import typer

import doomcut
from doomcut.calibration.cascade import Watch
from doomcut.rollout import load_config
from doomcut.rollout.config.files import config_fields, shipped_configs
from doomcut.rollout.gating.settings import Settings
from doomcut.rollout.metrics.meter import Meter
from doomcut.rollout.storage.records import SCHEMA
from doomcut.rollout.trainers import OnlineGate
from doomcut.rollout.trainers.trl import GRPOTrainer
from doomcut.scripts.cli import app

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = ("calibration", "envs", "probes", "rollout", "rollout.engines", "rollout.trainers")


def signature(name, function):
    """Facts that stay true when an optional parameter is added at the end."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, p in enumerate(named):
        if p.default is not p.empty:
            plain = f"={p.default!r}" if isinstance(p.default, str | int | float | None) else ""
            yield f"{name} {'*' if p.kind == p.KEYWORD_ONLY else place}:{p.name}{plain}"


def names(name, thing):
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{member.name}={member.value}" for member in thing)
    elif inspect.isfunction(thing):
        yield from signature(name, thing)
    elif inspect.isclass(thing):
        if hasattr(thing, "model_fields"):
            yield from (f"{name}.{field}" for field in thing.model_fields)
        else:
            yield from signature(name, thing.__init__)
        own = [base for base in thing.__mro__ if base.__module__.startswith("doomcut")]
        for member in {member for base in own for member in vars(base)}:
            if not member.startswith(("_", "model_")):
                yield from names(f"{name}.{member}", getattr(thing, member))
    elif inspect.ismethod(thing):
        yield from signature(name, thing)
    else:
        yield name


def flags(name, command):
    yield name
    yield from (f"{name} {spelling}" for parameter in command.params for spelling in parameter.opts)
    for word, child in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", child)


def surface():
    for package in PACKAGES:
        module = import_module(f"doomcut.{package}")
        for name in module.__all__:
            yield from names(f"{package}.{name}", getattr(module, name))
    yield from (line for name in doomcut.__all__ for line in names(name, getattr(doomcut, name)))
    yield from names("calibration.Watch", Watch)
    yield from signature("rollout.trainers.trl.GRPOTrainer", GRPOTrainer.__init__)
    yield from (f"gate setting {name}" for name in Settings.model_fields)
    yield from (f"gate metric {key}" for key in doomcut.Gate().metrics())
    training = OnlineGate(load_config("quickstart"))
    training.close(training.open(1), [])
    yield from (f"training metric {key}" for key in training.metrics() if key.startswith(("total/", "gate/")))
    yield from flags("command doomcut", typer.main.get_command(app))
    yield from (f"config {name}" for name in shipped_configs())
    yield from (f"setting {key}" for key, _ in config_fields())
    yield from (f"column {name}" for name in SCHEMA.names)
    yield from (f"metric {key}" for key in Meter(load_config("quickstart"), 1).snapshot())


def test_nothing_pinned_is_gone_and_nothing_new_is_unpinned():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert sorted(pinned - now) == []
    assert sorted(now - pinned) == [], "run tests/test_surface.py to pin these"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*PINNED.read_text().splitlines(), *surface()})))
