"""What the rollout code needs to know about a family of tasks."""

from abc import abstractmethod
from typing import Any, ClassVar

import gymnasium
from pydantic import BaseModel, ConfigDict, Field

from .prompt import Prompt, parse_action


class Suite(BaseModel):
    """The `env` section of a config: small and picklable, and the maker of environments on a worker.

    An environment takes its task as `reset(options={"task": name})`. It reports a well-formed action that
    it could not carry out with `info["rejected"] = True`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    instant: ClassVar[bool] = False
    """Whether steps take microseconds, and so need no thread of their own."""

    success_reward: float = Field(default=1.0, description="The least total reward that counts as a success.")

    @abstractmethod
    def make(self) -> gymnasium.Env[str, str]: ...

    @abstractmethod
    def task_names(self) -> list[str]:
        """The pool that episodes are drawn from, in an order that is the same on every machine."""

    @abstractmethod
    def build_prompt(self) -> Prompt: ...

    @abstractmethod
    def rules(self) -> dict[str, Any]:
        """Whatever changes how a task plays, a fingerprint of the data included; not the choice of tasks."""

    def check_tasks(self, names: list[str]) -> None:
        """Raise ValueError for a task that the environment is known not to have."""

    def parse(self, reply: str, prompt: Prompt) -> str | None:
        return parse_action(reply, prompt.action_format)
