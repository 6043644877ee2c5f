"""The settings that `gym` and `agentgym` environments share: the tasks, the prompt and the parser."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt, field_validator

from ..prompt import FORMAT, Prompt, after_thinking
from ..suite import Suite
from . import user_code

Reference = Annotated[str, AfterValidator(user_code.anchored)]

_parser_of: Callable[[str], Any] = cache(user_code.load)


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
    parser: Reference | None = Field(
        default=None,
        description="A `module:function` or `file.py:function` that takes a reply and returns its action, "
        "or None if it is malformed.",
    )

    @field_validator("tasks", mode="wrap")
    @classmethod
    def _some_tasks(cls, tasks: object, validate: Callable[[object], Any]) -> Any:
        try:
            if chosen := validate(tasks):
                return chosen
        except ValueError:
            pass  # pydantic would explain each member of the union
        raise ValueError(f"must be a list of names or a number of tasks, not {tasks!r}")

    @field_validator("parser")
    @classmethod
    def _names_a_function(cls, parser: str | None) -> str | None:
        if parser is not None and not all(parser.rpartition(":")):
            raise ValueError(f"must be module:function or file.py:function, not {parser!r}")
        return parser

    def task_names(self) -> list[str]:
        names = map(str, range(self.tasks)) if isinstance(self.tasks, int) else self.tasks
        return list(dict.fromkeys(names))

    def build_prompt(self) -> Prompt:
        instructions, reminder = self.instructions, self.reminder
        if self.parser and not self.action_format:  # the built-in texts would ask for another format
            instructions = instructions.replace(FORMAT, "")
            reminder = reminder or "Your reply held no action. Reply in the form that you were asked for."
        return Prompt(instructions, self.action_format or "react", tuple(self.examples), reminder)

    def rules(self) -> dict[str, Any]:
        parser = self.parser and user_code.identity(self.parser)
        return self.model_dump(include={"type", "success_reward"}) | {"parser": parser}

    def check_available(self) -> None:
        if self.parser and not callable(_parser_of(self.parser)):
            raise ValueError(f"the parser {self.parser} is not a function")

    def parse(self, reply: str, prompt: Prompt) -> str | None:
        if not self.parser:
            return super().parse(reply, prompt)
        if (answer := after_thinking(reply)) is None:
            return None
        action = (parser := _parser_of(self.parser))(answer)
        if action is None and answer != reply:  # a parser may insist on the tags, but never sees a draft
            action = parser(f"<think>...</think>{answer}")
        if not isinstance(action, str | None):
            raise TypeError(f"a parser must return text or None, not {type(action).__name__}")
        return action or None
