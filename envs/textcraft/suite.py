"""Choosing TextCraft tasks, and reading a reply as AgentGym does."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ..prompt import Prompt
from ..suite import Split, Suite, split_of
from .env import TextCraftEnv, check_goal
from .prompts import PROMPTS, PromptName
from .recipes import recipe_book
from .solver import solve

_NOISE = re.compile(r"[^A-Za-z0-9, ]+")


class TextCraftSuite(Suite):
    instant: ClassVar[bool] = True

    type: Literal["textcraft"] = Field(
        default="textcraft",
        description="The built-in [TextCraft](environments.md#textcraft). It is the type if none is given.",
    )
    depths: list[Literal[1, 2, 3, 4]] = Field(
        default=[1, 2, 3, 4], description="The recipe depths of the goals to run."
    )
    split: Split = Field(
        default="all", description="Which goals to run: `train`, `test` (about one in five) or `all`."
    )
    tasks: list[str] | None = Field(
        default=None, description="Goals by name, in place of `env.depths` and `env.split`."
    )
    distractors: int = Field(
        default=10, ge=0, description="The most crafting commands that a task lists without needing them."
    )
    prompt: PromptName = Field(
        default="react",
        description="`react` asks for a thought and an action, for capable models. `examples` asks for the "
        "bare action after three worked examples, for small models. `plain` has no examples, for "
        "warm-started models.",
    )

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        self.check_tasks(self.tasks or [])
        if not self.task_names():
            raise ValueError("these settings select no task")
        return self

    def make(self) -> TextCraftEnv:
        return TextCraftEnv(self.distractors)

    def task_names(self) -> list[str]:
        if self.tasks is not None:
            return list(dict.fromkeys(self.tasks))
        goals = recipe_book().goals
        return [
            task for task in goals if goals[task] in self.depths and self.split in ("all", split_of(task))
        ]

    def build_prompt(self) -> Prompt:
        return PROMPTS[self.prompt].in_format(self.action_format)

    def rules(self) -> dict[str, Any]:
        settings = self.model_dump(include={"type", "distractors", "success_reward"})
        return settings | {"data": recipe_book().fingerprint}

    def kinds(self, tasks: Sequence[str]) -> dict[str, list[int]]:
        return {"depths": sorted({recipe_book().goals.get(task, 0) for task in tasks})}

    def check_tasks(self, names: Sequence[str]) -> None:
        for name in names:
            check_goal(name)

    def parse(self, reply: str, prompt: Prompt) -> str | None:
        return " ".join(_NOISE.sub("", super().parse(reply, prompt) or "").split()) or None

    def demonstrations(self, depths: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """The depths take turns."""
        rng = np.random.default_rng(0)
        goals = TextCraftSuite(split="train").task_names()
        pools = [[task for task in goals if recipe_book().goals[task] == depth] for depth in depths]
        for tasks in zip(*[itertools.cycle(rng.permutation(pool).tolist()) for pool in pools], strict=True):
            yield from ((task, solve(task)) for task in tasks)
