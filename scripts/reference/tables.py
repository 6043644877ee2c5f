"""The parts of the reference that come from the running program: settings, commands, metrics and versions."""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import typer
from packaging.requirements import Requirement
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ...rollout.config import Config
from ...rollout.config.files import config_fields, shipped_configs
from ...rollout.metrics.keys import KEYS
from ..cli import app

CHECKOUT = Path(__file__).parents[2]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        return " ".join(text.split()).replace("|", "\\|")

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def settings() -> str:
    sections: dict[str, list[tuple[str, FieldInfo]]] = defaultdict(list)
    for key, field in config_fields():
        if not key.startswith("env.") and field.description:
            sections[f"`{key.partition('.')[0]}`" if "." in key else "Top level"].append((key, field))
    suites: list[type[BaseModel]] = list(getattr(Config.model_fields["env"].annotation, "__args__", ()))
    for suite in suites:
        for name, field in suite.model_fields.items():
            alike = all(name in each.model_fields for each in suites) and name not in ("type", "tasks")
            section = "`env`" if alike else f"`env` of type `{suite.model_fields['type'].default}`"
            if field.description and f"env.{name}" not in dict(sections[section]):
                sections[section].append((f"env.{name}", field))
    return "\n\n".join(
        f"## {title}\n\n"
        + table(
            ["Key", "Default", "Meaning"], ([f"`{key}`", _default(f), f.description or ""] for key, f in rows)
        )
        for title, rows in sorted(sections.items(), key=lambda section: section[0] != "Top level")
    )


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}) or isinstance(value, BaseModel):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def configs() -> str:
    def comment(name: str) -> str:
        lines = (CHECKOUT / "configs" / f"{name}.yaml").read_text(encoding="utf-8").splitlines()
        return " ".join(line[2:] for line in takewhile(lambda line: line.startswith("# "), lines))

    rows = ([f"`{name}`", comment(name)] for name in shipped_configs())
    return "## Shipped configs\n\n" + table(["Name", "What it runs"], rows)


def commands() -> str:
    return "\n\n".join(_command("doomcut", typer.main.get_command(app)))


def _command(name: str, command: Any) -> Iterator[str]:
    children = getattr(command, "commands", {})
    if name != "doomcut" and not children:
        yield f"## `{name}`"
    if name == "doomcut" or not children:
        yield command.help or ""
    if rows := [_parameter(each) for each in command.params if not getattr(each, "hidden", False)]:
        arguments = [label.strip("`") for label, *_ in rows if not label.startswith("`-")]
        yield f"```text\n{' '.join([name, *arguments, '[OPTIONS]'])}\n```"
        yield table(["Argument", "Default", "Meaning"], rows)
    for word, child in children.items():
        yield from _command(f"{name} {word}", child)


def _parameter(parameter: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        label = parameter.name.upper() + "..." * (parameter.nargs == -1)
        label = f"`{label}`" if parameter.required else f"`[{label}]`"
    else:
        label = ", ".join(f"`{spelling}`" for spelling in (*parameter.opts, *parameter.secondary_opts))
    default = "" if str(parameter.default) in ("None", "False", "()", "[]") else f"`{parameter.default}`"
    return [label, "required" if parameter.required else default, parameter.help or ""]


def metrics() -> str:
    return "\n\n".join(
        f"## {title}\n\n"
        + table(["Key", "Meaning"], ([f"`{key.replace(', ', '`, `')}`", text] for key, text in rows.items()))
        for title, rows in KEYS.items()
    )


def versions() -> str:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    accepted = {each.name: each.specifier for group in groups for each in map(Requirement, group)}
    pins = (CHECKOUT / "tests" / "versions.txt").read_text()
    rows = [
        [name, version, f"`{accepted[name]}`", remark]
        for name, version, remark in re.findall(r"^(\S+)==(\S+) +# (.*)", pins, re.MULTILINE)
    ]
    return (
        f"The test suites run with exactly these versions, on Python 3.11, Linux and a CPU. "
        f"doomcut needs Python `{project['requires-python']}`. Other versions in the accepted range "
        f"install, and are untested.\n\n{table(['Package', 'Tested', 'Accepted', 'Note'], rows)}"
    )


TABLES: dict[str, Callable[[], str]] = {
    f"@{function.__name__}": function for function in (settings, configs, commands, metrics, versions)
}
