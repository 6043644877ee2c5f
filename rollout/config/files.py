"""Configs from YAML and `key=value`, with errors that name the key."""

import difflib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from ...calibration.files import check_size
from ...envs.tools.functions import reference_to
from ..runtime.cluster import environment
from . import Config

ConfigSource = Config | Mapping[str, Any] | str | PathLike[str]

MAX_BYTES = 10**7
MAX_VALUES = 200_000
"""OmegaConf's own limit, of 10,000, is too low for a list of tasks."""


def shipped_configs() -> list[str]:
    names = (file.name for file in resources.files("doomcut.configs").iterdir())
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """From a YAML file, the name of a shipped config, a mapping or a Config, then `key=value` overrides.

    Values are taken as they are written: `${...}` is not expanded.
    """
    if isinstance(source, Config):
        source = source.model_dump(mode="json", exclude=None if source.env_given else {"env"})
    place = "the config" if isinstance(source, Mapping) else str(source)
    try:
        with environment({"OMEGACONF_MAX_YAML_EXPANDED_NODES": str(MAX_VALUES)}):
            tree = OmegaConf.create(_plain(dict(source)) if isinstance(source, Mapping) else _read(source))
        if not isinstance(tree, DictConfig):
            raise ValueError(f"{place} must hold keys and values, not a list")
        for place in overrides:
            if "=" not in place:
                raise ValueError(f"{place!r} is not of the form key=value")
            tree.merge_with_dotlist([place])
    except UnicodeDecodeError:
        raise ValueError(f"{place} is not UTF-8 text; save it as UTF-8") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ValueError(f"cannot read {place}: {' '.join(str(error).split())}") from None
    try:
        return Config.model_validate(OmegaConf.to_container(tree))
    except ValidationError as error:
        raise ValueError("; ".join(map(_explain, error.errors()))) from None


def config_fields(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, sections included."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from config_fields(kind, f"{prefix}{name}.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= (
            flatten(value, f"{prefix}{key}.")
            if isinstance(value, Mapping) and value
            else {prefix + key: value}
        )
    return flat


def _plain(value: Any) -> Any:
    """With the functions of an environment of tools by their names."""
    if isinstance(value, dict | list):
        return (
            list(map(_plain, value)) if isinstance(value, list) else {k: _plain(v) for k, v in value.items()}
        )
    return reference_to(value) if inspect.isroutine(value) else value


def _read(source: str | PathLike[str]) -> str:
    if Path(source).is_file():
        check_size(Path(source), MAX_BYTES, "config")
        return Path(source).read_text(encoding="utf-8-sig")
    if source in shipped_configs():
        return resources.files("doomcut.configs").joinpath(f"{source}.yaml").read_text(encoding="utf-8")
    raise ValueError(f"{source} is neither a file nor a shipped config ({', '.join(shipped_configs())})")


def _explain(problem: Any) -> str:
    path = [str(part) for part in problem["loc"]]
    if path[:1] == ["env"]:
        del path[1:2]  # pydantic names the member of the union here
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        known = [name for name, _ in config_fields() if name != key]
        nearest = [name for name in known if name.endswith(f".{path[-1]}")] or difflib.get_close_matches(
            key, known
        )
        return f"unknown key {key}" + (f" (did you mean {nearest[0]}?)" if nearest else "")
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "value_error":
        return f"{key or 'config'}: {problem['ctx']['error']}"
    return f"{key}: {problem['msg']}, not {problem['input']!r}"
