"""What the rollout code needs to know about a family of tasks."""

import zlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from .cache import digest
from .prompt import ActionFormat, Prompt, parse_action

Split = Literal["train", "test", "all"]


def split_of(unit: str) -> Split:
    """About one sampling unit in five is for testing, decided by its name alone."""
    return "test" if zlib.crc32(unit.encode()) % 5 == 0 else "train"


class Suite(BaseModel):
    """The `env` section of a config: small and picklable, and the maker of environments on a worker.

    Its environments keep to `contract.py`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    instant: ClassVar[bool] = False
    """Whether steps take microseconds, and so need no thread of their own."""
    info_keys: ClassVar[tuple[str, ...]] = ()
    """Those that the episode loop needs as they are."""

    success_reward: float = Field(
        default=1.0,
        description="The least total reward that counts as a success, unless the environment gives "
        "`info['success']`.",
    )
    action_format: ActionFormat | None = Field(
        default=None,
        description="The [format of a reply](environments.md#action-formats): `react`, `bare` or `json`. By "
        "default that of `env.prompt`, or else `react`. Not for `tools`.",
    )
    isolation: Literal["thread", "process"] = Field(
        default="thread",
        description="Whether each episode's environment runs on a `thread` or in [a "
        "`process`](environments.md#isolation).",
    )

    @abstractmethod
    def make(self) -> gymnasium.Env[str, str]: ...

    @abstractmethod
    def task_names(self) -> Sequence[str]:
        """The pool that episodes are drawn from, in an order that is the same on every machine."""

    @abstractmethod
    def build_prompt(self) -> Prompt: ...

    @abstractmethod
    def rules(self) -> dict[str, Any]:
        """Whatever changes how a task runs, a fingerprint of the data included; not the choice of tasks."""

    def kinds(self, tasks: Sequence[str]) -> dict[str, list[int]]:
        """What makes these tasks unlike the environment's others. A split into train and test does not."""
        return {}

    def unit_of(self, task: str) -> str:
        """The sampling unit: tasks that share one are too alike to count as independent."""
        return task

    def task_units(self) -> np.ndarray:
        """Return a number for each task of the pool, which the tasks of one unit share."""
        return np.arange(len(self.task_names()))

    def task_digest(self) -> str:
        """Return a digest of the pool that does not depend on its order."""
        return digest(sorted(self.task_names()))

    def check_tasks(self, names: Sequence[str]) -> None:
        """Raise ValueError for a task that the environment is known not to have."""

    def check_available(self) -> None:
        """Raise an error if this machine lacks the code or the server that the environment needs."""

    def one_line(self) -> bool:
        """Whether an action ends with its line, so that what the policy writes after it is ignored."""
        return True

    def parse(self, reply: str, prompt: Prompt) -> str | None:
        return parse_action(reply, prompt.action_format, self.one_line())

    def demonstrations(self, depths: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """Train tasks, each with actions that solve it: for a warm start."""
        return iter(())
