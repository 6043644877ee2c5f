"""Loads a config from a file, a shipped name or a mapping, applies overrides, and explains mistakes."""

import difflib
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from pydantic import BaseModel, ValidationError

from ...calibration.files import check_size
from ...envs.tools.functions import reference_to
from .job import Config
from .reading import config_fields, kinds_of, read_override, read_yaml

ConfigSource = Config | Mapping[str, Any] | str | PathLike[str]

MAX_BYTES = 10**7
_OVERRIDE = re.compile(r"((?:\\.|[^=\\])+)=(.*)", re.DOTALL)
_STEP = re.compile(r"(?:\\.|[^.\[\]\\])+")
"""One name or index of a key such as `a.b[0]`. A backslash makes a dot, a bracket or `=` part of a name."""


def shipped_configs() -> list[str]:
    names = (file.name for file in resources.files("doomcut.configs").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Read a UTF-8 YAML file, a shipped config, a mapping or a `Config`; then apply `key=value` texts."""
    if isinstance(source, Config):
        # These two stay unset, since a job warns where it has to fall back on their defaults.
        unset = {"success_reward"} - source.env.model_fields_set
        source = source.model_dump(mode="json", exclude={"env": unset} if source.env_given else {"env"})
    place = "the config" if isinstance(source, Mapping) else str(source)
    try:
        tree = _plain(dict(source)) if isinstance(source, Mapping) else read_yaml(_read(source)) or {}
        if isinstance(tree, list):
            raise ValueError(f"{place} must hold keys and values, not a list")
        tree = _nested(tree if isinstance(tree, dict) else {tree: None})
        for place in overrides:
            _override(tree, place)
    except UnicodeDecodeError:
        raise ValueError(f"{place} is not UTF-8 text; save it as UTF-8") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ValueError(f"cannot read {place}: {cause}") from None
    except RecursionError:
        raise ValueError(f"cannot read {place}: it holds itself, or is nested too deeply") from None
    try:
        return Config.model_validate(_without_blanks(tree))
    except ValidationError as error:
        raise ValueError("; ".join(map(_explain, error.errors()))) from None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values by their dotted keys. An empty mapping counts as a value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _plain(value: Any, key: str = "") -> Any:
    """Copy a config that was given in Python, with each function replaced by a reference to it."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: _plain(each, f"{key}.{name}".removeprefix(".")) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, key) for each in value]
    if inspect.isroutine(value):
        return reference_to(value)
    if not isinstance(value, str | int | float | bytes | Path | Enum | None):
        raise ValueError(f"{key}: a config is stored as JSON, so it cannot hold {value!r:.60}")
    return value


def _nested(section: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Put each key such as `limits.turns` into its section. A free-form mapping keeps its own keys."""
    tree: dict[str, Any] = {}
    for key, value in section.items():
        name, _, rest = str(key).partition(".")
        value = {rest: value} if rest else value
        if isinstance(value, dict) and BaseModel in kinds_of(prefix + name):
            value = _nested(value, f"{prefix}{name}.")
        elif rest:
            value = _path_to(rest.split("."), value[rest])
        tree = _joined(tree, {name: value}, prefix)
    return tree


def _path_to(names: list[str], value: Any) -> Any:
    return {names[0]: _path_to(names[1:], value)} if names else value


def _joined(first: dict[str, Any], second: dict[str, Any], prefix: str) -> dict[str, Any]:
    tree = dict(first)
    for name, value in second.items():
        both = tree.get(name), value
        if name in tree:
            if both == (None, None) or not all(isinstance(each, dict | None) for each in both):
                raise yaml.YAMLError(f"found duplicate key {prefix}{name}")
            value = _joined(both[0] or {}, value or {}, f"{prefix}{name}.")
        tree[name] = value
    return tree


def _override(tree: dict[str, Any], override: str) -> None:
    found = _OVERRIDE.fullmatch(override)
    if not found or not _STEP.search(found[1]):
        raise ValueError(f"{override!r} is not of the form key=value")
    steps = [re.sub(r"\\(.)", r"\1", step) for step in _STEP.findall(found[1])]
    key = ".".join(steps)
    value = read_override(key, found[2])
    if isinstance(value, dict) and BaseModel in kinds_of(key):
        value = _nested(value, f"{key}.")
    try:
        _set(tree, steps, value)
    except (IndexError, ValueError):
        raise ValueError(f"cannot set {found[1]}: the list has no such place") from None


def _set(old: Any, steps: list[Any], value: Any) -> Any:
    """A mapping is merged into a mapping, and anything else replaces what was there."""
    if not steps:
        if not (isinstance(old, dict) and isinstance(value, dict)):
            return value
        return old | {name: _set(old.get(name), [], each) for name, each in value.items()}
    if isinstance(old, list):
        old[int(steps[0])] = _set(old[int(steps[0])], steps[1:], value)
        return old
    old = old if isinstance(old, dict) else {}
    name = next((name for name in old if str(name) == steps[0]), steps[0])
    old[name] = _set(old.get(name), steps[1:], value)
    return old


def _without_blanks(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """YAML gives null for a section, a mapping or a list whose lines are all commented out."""
    kept = {}
    for name, value in section.items():
        key = prefix + name
        kinds = kinds_of(key)
        if isinstance(value, dict) and BaseModel in kinds:
            kept[name] = _without_blanks(value, f"{key}.")
        elif value is not None or type(None) in kinds or not _may_be_blank(key):
            kept[name] = value
    return kept


def _may_be_blank(key: str) -> bool:
    """Whether null may stand for the default. For `env.tasks` it may not, since its default is not empty."""
    empty = (name for name, field in config_fields() if field.default in ([], {}))
    return BaseModel in kinds_of(key) or key in empty


def _read(source: str | PathLike[str]) -> str:
    if Path(source).is_file():
        check_size(Path(source), MAX_BYTES, "config")
        return Path(source).read_text(encoding="utf-8-sig")
    if source in shipped_configs():
        return resources.files("doomcut.configs").joinpath(f"{source}.yaml").read_text(encoding="utf-8")
    raise ValueError(f"{source} is neither a file nor a shipped config ({', '.join(shipped_configs())})")


def _explain(problem: Any) -> str:
    path = [str(part) for part in problem["loc"]]
    member = path.pop(1) if path[:1] == ["env"] and path[1:] else None  # of the union
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        if member and kinds_of(key):
            return f"unknown key {key} (it is for another env.type than {member})"
        known = [name for name, _ in config_fields() if name != key]
        in_other_sections = [name for name in known if name.endswith(f".{path[-1]}")]
        nearest = in_other_sections or difflib.get_close_matches(key, known)
        return f"unknown key {key}" + (f" (did you mean {nearest[0]}?)" if nearest else "")
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "value_error":
        return f"{key or 'config'}: {problem['ctx']['error']}"
    message = f"{key}: {problem['msg']}, not {problem['input']!r}"
    if problem["type"] == "string_type" and isinstance(problem["input"], dict | list):
        message += " (put the text in quotes)"
    return message
