"""The config's side of an environment of tools."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from ..adapters import user_code
from ..cache import digest
from ..prompt import Prompt
from ..suite import Suite
from .env import ToolEnv
from .event_loop import run_on_shared_loop, run_on_this_thread
from .functions import Tool, load_tool, reference_to, tool_name
from .tasks import Row, fingerprint, read_tasks

Function = Annotated[str, BeforeValidator(reference_to), AfterValidator(user_code.function_reference)]


class ToolSuite(Suite):
    info_keys = ("messages",)

    type: Literal["tools"] = Field(
        default="tools",
        description="Your Python functions as [tools](environments.md#tools). Giving `env.tools` or "
        "`env.reward` implies it.",
    )
    tools: list[Function] = Field(
        default=[],
        description="The functions that the model may call, each as `module:function` or `file.py:function`.",
    )
    reward: Function = Field(
        description="A `module:function` or `file.py:function` that takes the episode's messages and the "
        "task's row, and returns the reward, or a dict of `reward` and `success`.",
    )
    tasks: str = Field(description="A JSONL or Parquet file, with a `prompt` in each row.")
    instructions: str = Field(
        default="", description="The system message. It is added to any that a task's prompt has."
    )

    @field_validator("tasks", mode="before")
    @classmethod
    def _anchored(cls, tasks: object) -> str:
        if not isinstance(tasks, str | PathLike):
            raise ValueError(f"must be the path of a JSONL or Parquet file, not {tasks!r:.60}")
        return str(Path(tasks).expanduser().resolve())

    @field_validator("tools")
    @classmethod
    def _names_differ(cls, tools: list[str]) -> list[str]:
        names = list(map(tool_name, tools))
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two tools are named {name}")
        return tools

    @field_validator("action_format")
    @classmethod
    def _has_none(cls, action_format: object) -> None:
        if action_format is not None:
            raise ValueError("tools are called in the model's own format; see model.renderer")

    def make(self) -> ToolEnv:
        tools = {tool_name(reference): load_tool(reference) for reference in self.tools}
        reward = user_code.load_function(self.reward)
        return ToolEnv(
            row_of=self.row,
            instructions=self.instructions,
            tools=tools,
            reward=reward,
            run_async=run_on_this_thread if self.isolation == "process" else run_on_shared_loop,
        )

    def task_names(self) -> list[str]:
        return list(self._rows())

    def row(self, task: str) -> Row:
        row = self._rows().get(task)
        if row is None:
            raise ValueError(f"{self.tasks} has no task {task!r}")
        return row

    def tool(self, name: str) -> Tool:
        """Return a tool by its name. The message of the `ValueError` is written for the model."""
        references = {tool_name(reference): reference for reference in self.tools}
        if name not in references:
            raise ValueError(f"there is no tool {name!r:.60}; the tools are {', '.join(references)}")
        return load_tool(references[name])

    def schemas(self) -> list[dict[str, Any]]:
        return [load_tool(reference).schema for reference in self.tools]

    def build_prompt(self) -> Prompt:
        return Prompt(self.instructions, "react")

    def rules(self) -> dict[str, Any]:
        return self.model_dump(include={"type", "success_reward"}) | {
            "tools": list(map(user_code.identity, self.tools)),
            "tool_schemas": f"text with digest {digest(self.schemas())}",
            "reward": user_code.identity(self.reward),
        }

    def unit_of(self, task: str) -> str:
        unit = self.row(task).get("unit")
        return task if unit is None else str(unit)

    def task_units(self) -> np.ndarray:
        return np.unique(list(map(self.unit_of, self.task_names())), return_inverse=True)[1]

    def task_digest(self) -> str:
        return digest(sorted(map(fingerprint, self._rows().values())))

    def check_tasks(self, names: Sequence[str]) -> None:
        for name in names:
            self.row(name)

    def check_available(self) -> None:
        self._rows()
        for reference in self.tools:
            load_tool(reference)
        user_code.check_function(self.reward, ("messages", "task"))

    def _rows(self) -> dict[str, Row]:
        return read_tasks(Path(self.tasks))
