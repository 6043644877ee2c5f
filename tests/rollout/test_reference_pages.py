"""The manual's lists of metrics, columns and engine fields are those of the code."""

import ast
import dataclasses
import re

import pytest

import doomcut
from doomcut.rollout import Episode, EpisodeSpec, Group, Turn, load_config
from doomcut.rollout.engines import Capabilities, Generation, Request
from doomcut.rollout.metrics.keys import KEYS
from doomcut.rollout.metrics.meter import Meter
from doomcut.rollout.storage.records import SCHEMA
from doomcut.rollout.trainers.config_gate import close_step
from support import REPOSITORY

MEANINGS = {key: text for rows in KEYS.values() for keys, text in rows.items() for key in keys.split(", ")}
SOURCES = [
    path.read_text()
    for folder in ("rollout", "scripts/commands")
    for path in (REPOSITORY / folder).rglob("*.py")
    if path.name != "keys.py"
]


def fits(listed, key):
    return re.fullmatch(re.sub("[A-Z]+", "[^/]+", listed), key)


def literal_keys():
    """Those that the source spells out as the keys of a dict."""
    dicts = (node for text in SOURCES for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Dict))
    names = {key.value for node in dicts for key in node.keys if isinstance(key, ast.Constant)}
    return {name for name in names if re.fullmatch(r"[a-z]+/\w+", str(name))}


def logged_keys():
    """Those of a gate, a collector and a training step, and those that the source spells out."""
    config = load_config("quickstart")
    gate = doomcut.Gate()
    step = close_step(gate, gate.open_batch(1), [], config)
    return {*gate.metrics(), *gate.verdict().metrics(), *Meter(config, 1).snapshot(), *step, *literal_keys()}


def is_composed(listed):
    """Whether one file has an f-string that could make it, and both of its ends."""
    with_plugin_name = 'f"' + listed.replace("doomcut/", "{NAME}/") + '"'
    if any(with_plugin_name in text for text in SOURCES):
        return True
    first, *_, last = listed.split("/")
    made = rf'f"{first}/[^"]*{{|f"{{prefix}}/{last}"'
    end = "" if last.isupper() else rf'["/]{last}"'
    return any(all(re.search(each, text) for each in (made, f'"{first}/', end)) for text in SOURCES)


def test_every_metric_is_listed():
    logged = logged_keys()
    assert len(logged) > 100
    unlisted = [
        key for key in logged if not any(fits(each, key) or each == f"doomcut/{key}" for each in MEANINGS)
    ]
    assert unlisted == []


def test_no_listed_metric_is_invented():
    logged = logged_keys()
    logged |= {f"doomcut/{key}" for key in logged}
    invented = [each for each in MEANINGS if not (any(fits(each, k) for k in logged) or is_composed(each))]
    assert invented == []
    assert not any(map(is_composed, ["proxy/invented", "heldout/invented", "invented/recall"]))


def test_the_gate_s_metrics_are_marked():
    assert {key for key, text in MEANINGS.items() if text.endswith("(G)")} == set(doomcut.Gate().metrics())


def section(page, name):
    text = (REPOSITORY / "docs" / "reference" / f"{page}.md").read_text()
    return text.partition(f"\n## {name}\n")[2].partition("\n## ")[0]


@pytest.mark.parametrize(
    ("page", "kinds"),
    [("records", [Episode, EpisodeSpec, Turn, Group]), ("engines", [Request, Generation, Capabilities])],
)
def test_every_field_is_explained(page, kinds):
    for kind in kinds:
        explained = re.findall(r"^- `(\w+)[^`]*`: \S", section(page, f"`{kind.__name__}`"), re.M)
        unexplained = {field.name for field in dataclasses.fields(kind)} - set(explained)
        internal = {EpisodeSpec: {"setup"}, Episode: {"checkpoints"}}
        assert unexplained == internal.get(kind, set())


def test_every_column_is_explained():
    text = section("records", "`Episode`") + section("records", "Parquet columns")
    assert [name for name in SCHEMA.names if not re.search(f"`{name}[`:]", text)] == []
