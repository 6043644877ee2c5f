"""A Python function as a tool: its schema for the model, the check of a call, and the call itself."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from ..adapters import user_code
from ..contract import storable
from ..hosting.guard import NEEDS_MAIN_THREAD, describe

TASK = "task"
"""A parameter of this name gets the task's row, and the model is not told of it."""


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name = name
        self._function = function
        parameters = inspect.signature(function).parameters
        self._takes_task = TASK in parameters
        if self._takes_task and parameters[TASK].annotation in (str, int, "str", "int"):
            raise ValueError(
                f"a parameter `task` gets the task's row, as a dict; rename that of the tool {name}"
            )
        asked = [each for each in parameters.values() if each.name != TASK]
        for each in asked:
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise ValueError(f"the tool {name} takes `{each}`, and a model passes named arguments alone")
        self._names = [each.name for each in asked]
        try:
            hints = get_type_hints(function, include_extras=True)
            # Under aliases, since pydantic keeps some names for itself.
            fields: dict[str, Any] = {
                f"field{index}": (
                    Annotated[hints.get(each.name, Any), Field(alias=each.name)],
                    ... if each.default is each.empty else each.default,
                )
                for index, each in enumerate(asked)
            }
            self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (PydanticUserError, NameError, TypeError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ValueError(f"the arguments of the tool {name} cannot be given as JSON: {cause}") from None
        described = {
            key: value for key, value in schema.items() if key not in ("title", "additionalProperties")
        }
        about = {"name": name, "description": inspect.getdoc(function) or "", "parameters": described}
        self.schema = {"type": "function", "function": about}

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Convert the arguments to the function's types. The `ValueError` is written for the model."""
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
            raise ValueError(f"the arguments of {self.name} are wrong ({'; '.join(problems)})") from None
        return {name: value for name, (_, value) in zip(self._names, checked, strict=True)}

    def run(
        self, arguments: Mapping[str, Any], task: dict[str, Any], awaited: Callable[[Any], Any] = lambda r: r
    ) -> tuple[str, bool]:
        """Return the result as text, and whether the tool raised. The model is shown an error as a result."""
        try:
            checked = self.check(arguments)
            if self._takes_task:
                checked[TASK] = task
            result = awaited(self._function(**checked))
        except Exception as error:
            cause = describe(error)
            if NEEDS_MAIN_THREAD in cause:  # no fault of the model's
                raise
            return f"Error: {cause}", True
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        return storable(text), False


@cache
def load_tool(reference: str) -> Tool:
    return Tool(user_code.load_function(reference), tool_name(reference))


def tool_name(reference: str) -> str:
    return reference.rpartition(":")[2].rpartition(".")[2]


def reference_to(function: object) -> object:
    """Workers load a function by its name. Anything else is left for the config to check."""
    if not callable(function):
        return function
    module = inspect.getmodule(function)
    name = getattr(function, "__qualname__", "<")
    if module is None or "<" in name or inspect.ismethod(function) or not hasattr(module, "__file__"):
        raise ValueError(
            f"workers cannot load {function!r}; define it with `def`, at the top level of a file"
        )
    return f"{module.__file__ if module.__name__ == '__main__' else module.__name__}:{name}"
