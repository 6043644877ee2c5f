"""Reads YAML by the types of the settings, so that a text such as `007` or `12:30` keeps its spelling."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from .job import Config

log = logging.getLogger(__name__)

MAX_VALUES = 200_000
"""The most keys and values in a config, with every alias expanded."""

_TAG = "tag:yaml.org,2002:"
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def config_fields(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, sections included."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from config_fields(kind, f"{prefix}{name}.")


def kinds_of(key: str) -> frozenset[object]:
    """The types that a setting may have or hold, in any environment; none inside a free-form mapping."""
    return _kinds().get(key, frozenset())


@cache
def _kinds() -> dict[str, frozenset[object]]:
    def within(kind: Any) -> set[object]:
        origin = get_origin(kind)
        if origin is None:
            return {BaseModel if isinstance(kind, type) and issubclass(kind, BaseModel) else kind}
        inner = () if origin is dict else get_args(kind)
        return {list if origin is tuple else origin}.union(*map(within, inner))

    kinds: dict[str, frozenset[object]] = {}
    for key, field in config_fields():
        kinds[key] = kinds.get(key, frozenset()) | within(field.annotation)
    return kinds


def read_yaml(text: str, key: str = "") -> Any:
    """Read a whole config, or else the value of the setting `key`."""
    reader = _Reader(text)
    node = reader.root()
    return None if node is None else reader.value(node, key)


def read_override(key: str, text: str) -> Any:
    """The shell has taken the quotes off, so text is not read as YAML unless it is in quotes again."""
    setting = re.sub(r"(\.\d+)+$", "", key)
    typed = text.strip()
    kinds = kinds_of(setting)
    listed = setting != key
    if str not in kinds:
        value = read_yaml(text, key)
        # Inside a free-form mapping too, a `#` in an argument is text, and does not begin a comment.
        commented = isinstance(value, str | None) and bool(re.match(r"#|[^'\"|>].*\s#", typed))
        return typed if commented and not kinds else value
    if list in kinds and typed.startswith(("[", "- ")):
        return read_yaml(text, setting)
    with suppress(yaml.YAMLError):
        reader = _Reader(text)
        node = reader.root()
        if isinstance(node, yaml.ScalarNode) and not reader.after(node).strip():
            value = reader.value(node, setting, listed)
            return value if node.style or not isinstance(value, str) else typed
    return typed if typed or type(None) not in kinds else None


class _Reader(_Loader):
    """It types values as OmegaConf does, whose own reader refuses `${` and keeps no spelling."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._lines = text.splitlines()
        self._flattened = set()

    def root(self) -> yaml.Node | None:
        @cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.MappingNode):
                return 1 + sum(size(name) + size(value) for name, value in node.value)
            return 1 + sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

        node = self.get_single_node()
        if node is not None and size(node) > MAX_VALUES:
            raise yaml.YAMLError(
                f"it has more than {MAX_VALUES:,} keys and values, with its aliases expanded"
            )
        return node

    def value(self, node: yaml.Node, key: str, listed: bool = False) -> Any:
        if node.tag == _TAG + "seq" and isinstance(node, yaml.SequenceNode):
            return [self.value(each, key, True) for each in node.value]
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            return {
                self.construct_object(name): self.value(each, f"{key}.{name.value}".removeprefix("."))
                for name, each in node.value
            }
        kinds = kinds_of(key)
        if isinstance(node, yaml.ScalarNode) and not node.style and str in kinds:
            rest = self.after(node)
            if re.match(r" #\S", rest):
                log.warning(
                    "%s: %.40r is read as a comment. If it is text, put the value in quotes", key, rest
                )
            # The text keeps its spelling, unless it unsets the setting or is a number that the setting takes.
            absent = node.tag == _TAG + "null" and bool(node.value or kinds & {type(None), list})
            count = int in kinds and node.tag in (_TAG + "int", _TAG + "float")
            if listed or not (absent or count):
                return node.value
        return self.construct_object(node, deep=True)

    def after(self, node: yaml.Node) -> str:
        """The rest of the line on which it ends."""
        end = node.end_mark
        return "".join(self._lines[end.line : end.line + 1])[end.column :]

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node in self._flattened:  # what `<<` has added to it may repeat its own keys
            return
        self._flattened.add(node)
        seen = set()
        for name, _ in node.value:
            plain = isinstance(name, yaml.ScalarNode)
            if not plain or (name.value in seen and name.tag != _TAG + "merge"):
                problem = f"found duplicate key {name.value}" if plain else "put text with braces in quotes"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
            seen.add(name.value)
        super().flatten_mapping(node)


_Reader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_Reader.add_constructor(_TAG + "timestamp", _Reader.construct_yaml_str)
_Reader.add_multi_constructor(
    _TAG + "python/object/apply:pathlib.", lambda reader, _, node: Path(*reader.construct_sequence(node))
)
