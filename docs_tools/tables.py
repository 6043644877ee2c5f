"""Writes the tables that come from the running program: settings, configs, commands, metrics and versions."""

import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from typing import Any, get_args

import typer
from packaging.requirements import Requirement
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from doomcut.rollout.config import Config
from doomcut.rollout.config.files import config_fields, shipped_configs
from doomcut.rollout.metrics.keys import KEYS
from doomcut.scripts.cli import app

from . import CHECKOUT


def settings() -> str:
    # Each section maps its keys to their rows, so a key that every environment shares is listed once.
    sections: dict[str, dict[str, list[str]]] = defaultdict(dict, {"Top level": {}})
    for title, key, field in chain(_general_fields(), _environment_fields()):
        if field.description:
            sections[title].setdefault(key, [f"`{key}`", _default(field), field.description])
    return "\n\n".join(
        f"## {title}\n\n" + _table(["Key", "Default", "Meaning"], rows.values())
        for title, rows in sections.items()
    )


def _general_fields() -> Iterator[tuple[str, str, FieldInfo]]:
    for key, field in config_fields():
        section, dot, _ = key.partition(".")
        if not dot:
            yield "Top level", key, field
        elif section != "env":
            yield f"`{section}`", key, field


def _environment_fields() -> Iterator[tuple[str, str, FieldInfo]]:
    suites = get_args(Config.model_fields["env"].annotation)
    for suite in suites:
        own_title = f"`env` of type `{suite.model_fields['type'].default}`"
        for name, field in suite.model_fields.items():
            shared = all(name in each.model_fields for each in suites) and name not in ("type", "tasks")
            title = "`env`" if shared else own_title
            yield title, f"env.{name}", field


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}) or isinstance(value, BaseModel):
        return ""
    text = value if isinstance(value, str) else json.dumps(value)
    return f"`{text}`"


def configs() -> str:
    rows = []
    for name in shipped_configs():
        lines = (CHECKOUT / "configs" / f"{name}.yaml").read_text(encoding="utf-8").splitlines()
        comment = takewhile(lambda line: line.startswith("# "), lines)
        rows.append([f"`{name}`", " ".join(line.removeprefix("# ") for line in comment)])
    return "## Shipped configs\n\n" + _table(["Name", "What it runs"], rows)


def commands() -> str:
    return "\n\n".join(_command("doomcut", typer.main.get_command(app)))


def _command(name: str, command: Any) -> Iterator[str]:
    children = getattr(command, "commands", {})
    if not children:
        yield f"## `{name}`"
    if name == "doomcut" or not children:
        yield command.help or ""
    parameters = [each for each in command.params if not getattr(each, "hidden", False)]
    if parameters:
        usage = [name]
        usage += [_argument(each) for each in parameters if each.param_type_name == "argument"]
        yield f"```text\n{' '.join(usage)} [OPTIONS]\n```"
        yield _table(["Argument", "Default", "Meaning"], map(_parameter_row, parameters))
    for word, child in children.items():
        if not child.hidden:
            yield from _command(f"{name} {word}", child)


def _argument(parameter: Any) -> str:
    label = parameter.name.upper()
    if parameter.nargs == -1:
        label += "..."
    return label if parameter.required else f"[{label}]"


def _parameter_row(parameter: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        spellings = [_argument(parameter)]
    else:
        spellings = parameter.opts + parameter.secondary_opts
    if parameter.required:
        default = "required"
    elif str(parameter.default) in ("None", "False", "()", "[]"):
        default = ""
    else:
        default = f"`{parameter.default}`"
    return [_code_list(spellings), default, parameter.help or ""]


def metrics() -> str:
    sections = []
    for title, meanings in KEYS.items():
        rows = [[_code_list(keys.split(", ")), meaning] for keys, meaning in meanings.items()]
        sections.append(f"## {title}\n\n" + _table(["Key", "Meaning"], rows))
    return "\n\n".join(sections)


def versions() -> str:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = chain.from_iterable(project["optional-dependencies"].values())
    requirements = map(Requirement, chain(project["dependencies"], extras))
    accepted = {requirement.name: requirement.specifier for requirement in requirements}
    pins = (CHECKOUT / "tests" / "versions.txt").read_text()
    rows = [
        [name, version, f"`{accepted[name]}`", remark]
        for name, version, remark in re.findall(r"^(\S+)==(\S+) +# (.*)", pins, re.MULTILINE)
    ]
    table = _table(["Package", "Tested", "Accepted", "Note"], rows)
    return f"doomcut needs Python `{project['requires-python']}`.\n\n{table}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_row(header), _row(["---"] * len(header))]
    lines += map(_row, rows)
    return "\n".join(lines)


def _row(cells: Sequence[str]) -> str:
    escaped = [" ".join(cell.split()).replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
