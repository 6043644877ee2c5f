"""The settings that `gym` and `agentgym` environments share: the tasks, the prompt and the parser."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt, field_validator

from ..prompt import FORMAT, Prompt, after_thinking
from ..suite import Suite
from . import user_code


class UserSuite(Suite):
    tasks: list[str] | PositiveInt = Field(
        default=10_000,
        description="Task names, or a number N for the names 0 to N - 1. With `agentgym` it must be given, "
        "and the names are the server's task numbers.",
    )
    instructions: str = Field(
        default=FORMAT,
        description="The system message. `{format}` in it is replaced by a request to reply in the action "
        "format.",
    )
    examples: list[tuple[str, str]] = Field(
        default=[], description="Pairs of an observation and a reply, shown to the model as earlier turns."
    )
    reminder: str | None = Field(
        default=None,
        description="The answer to a reply that does not parse; by default a reminder of the action format.",
    )
    parser: Annotated[str, AfterValidator(user_code.function_reference)] | None = Field(
        default=None,
        description="A `module:function` or `file.py:function` that takes a reply and returns its action, "
        "or None if it is malformed.",
    )

    @field_validator("tasks", mode="wrap")
    @classmethod
    def _some_tasks(cls, tasks: object, validate: Callable[[object], Any]) -> Any:
        try:
            chosen = validate(tasks)
            if chosen:
                return chosen
        except ValueError:
            pass  # pydantic would explain each member of the union
        raise ValueError(f"must be a list of names or a number of tasks, not {tasks!r}")

    def task_names(self) -> list[str]:
        names = map(str, range(self.tasks)) if isinstance(self.tasks, int) else self.tasks
        return list(dict.fromkeys(names))

    def build_prompt(self) -> Prompt:
        instructions = self.instructions
        reminder = self.reminder
        if self.parser and not self.action_format:  # the built-in texts would ask for another format
            instructions = instructions.replace(FORMAT, "")
            reminder = reminder or "Your reply held no action. Reply in the form that you were asked for."
        return Prompt(instructions, self.action_format or "react", tuple(self.examples), reminder)

    def rules(self) -> dict[str, Any]:
        parser = user_code.identity(self.parser) if self.parser else None
        return self.model_dump(include={"type", "success_reward"}) | {"parser": parser}

    def check_available(self) -> None:
        if self.parser:
            user_code.load_function(self.parser)

    def parse(self, reply: str, prompt: Prompt) -> str | None:
        if not self.parser:
            return super().parse(reply, prompt)
        answer = after_thinking(reply)
        if answer is None:
            return None
        parser = user_code.load_function(self.parser)
        action = parser(answer)
        if action is None and answer != reply:  # a parser may insist on the tags, but never sees a draft
            action = parser(f"<think>...</think>{answer}")
        if not isinstance(action, str | None):
            raise TypeError(f"a parser must return text or None, not {type(action).__name__}")
        return action or None
