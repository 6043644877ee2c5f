"""Reads the stop's settings from a text such as `stop(recall=0.9, folder='runs/gate')`."""

import ast
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from ...config import WandbConfig
from ...gating.settings import Settings

ONE_NUMBER = {"baseline": "group", "skip_below": 0}
"""Any other values need an advantage for each turn, which verifiers does not have."""


class Options(BaseModel, extra="forbid"):
    gate: dict[str, Any]
    """Those of `Gate`'s settings that were given."""
    success: str | list[str] | None = None
    """The name of the reward or metric that says whether a trace succeeded."""
    path: Path | None = None
    """A saved gate or a cascade to start from."""
    folder: Path | None = None
    """Each process saves its gate and its metrics in a folder under this one, and resumes from there."""
    wandb: WandbConfig = WandbConfig()
    save_seconds: float = Field(default=60.0, gt=0)
    gate_eval: bool = False
    """Whether to gate the rollouts of verifiers' `eval` client too, as when that collects data."""

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        Settings.model_validate(self.gate)
        for name, value in ONE_NUMBER.items():
            if self.gate.get(name, value) != value:
                raise ValueError(f"verifiers gives the trainer one number, so {name} can only be {value!r}")
        for name in ("wandb", "save_seconds"):
            if name in self.model_fields_set and not self.folder:
                raise ValueError(f"{name} needs a folder too")
        return self


def read_options(text: str) -> Options:
    """Parse the text as a call whose arguments are literals. Nothing in it is run."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if isinstance(call, ast.Name):
            given = {}
        elif isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            given = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
        else:
            raise ValueError
    except (SyntaxError, ValueError):
        raise ValueError(
            f"write doomcut's stop as stop(recall=0.9, folder='runs/gate'), not {text}"
        ) from None
    # The arguments are flat, since verifiers splits the text at its last colon, and a dict would hold one.
    fields: dict[str, Any] = {"gate": {}}
    for name, value in given.items():
        if name in Settings.model_fields:
            fields["gate"][name] = value
        elif name.startswith("wandb_"):
            fields.setdefault("wandb", {})[name.removeprefix("wandb_")] = value
        else:
            fields[name] = value
    try:
        return Options.model_validate(fields)
    except ValidationError as error:
        causes = ("_".join(map(str, each["loc"])) + f": {each['msg']}" for each in error.errors())
        raise ValueError(f"in doomcut's {text}: {'; '.join(each.lstrip(': ') for each in causes)}") from None
