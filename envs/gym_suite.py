"""A suite over any registered Gymnasium environment whose observations and actions are text."""

from typing import Any, Literal

import gymnasium
from pydantic import Field

from .prompt import ActionFormat, Prompt
from .suite import Suite


class GymSuite(Suite):
    type: Literal["gym"] = "gym"
    id: str = Field(description="What `gymnasium.make` takes, such as `my_package.envs:Maze-v0`.")
    kwargs: dict[str, Any] = Field(default={}, description="Passed to `gymnasium.make`.")
    tasks: list[str] = Field(min_length=1, description="Task names, passed to `reset` as `options['task']`.")
    instructions: str = Field(default="", description="The system message.")
    action_format: ActionFormat = Field(default="react", description="`react` or `bare`.")

    def make(self) -> gymnasium.Env[str, str]:
        return gymnasium.make(self.id, disable_env_checker=True, **self.kwargs)

    def task_names(self) -> list[str]:
        return list(dict.fromkeys(self.tasks))

    def build_prompt(self) -> Prompt:
        return Prompt(self.instructions, self.action_format)

    def rules(self) -> dict[str, Any]:
        return self.model_dump(include={"type", "id", "kwargs", "success_reward"})
