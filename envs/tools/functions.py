"""A Python function as a tool: its schema for the model, the check of a call, and the call itself."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from ..adapters import user_code
from ..contract import storable
from ..hosting.guard import message_of, remedy_for
from ..masking import mask_observation
from .row_parameter import TASK, takes_row
from .schemas import Schema, pydantic_schema, tool_schema


class Tool:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name = name
        self._function = function
        parameters = dict(inspect.signature(function).parameters)
        for each in parameters.values():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise ValueError(f"the tool {name} takes `{each}`, and a model passes named arguments alone")
        try:
            self._takes_row = takes_row(function, name)
            if self._takes_row:
                del parameters[TASK]
            self._arguments = _arguments_model(function, name, parameters)
            self._arguments_schema = pydantic_schema(self._arguments)
        except (PydanticUserError, NameError, TypeError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ValueError(f"the arguments of the tool {name} cannot be given as JSON: {cause}") from None
        self._names = list(parameters)

    @cached_property
    def schema(self) -> Schema:
        """What the model is told. It loads torch, which a process that only runs tools should be spared."""
        return tool_schema(self._function, self.name, self._arguments_schema)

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
        """Return the result as TRL would write it, and whether the tool raised. An error is a result too."""
        try:
            checked = self.check(arguments)
            if self._takes_row:
                checked[TASK] = task
            result = awaited(self._function(**checked))
        except Exception as error:
            if remedy_for(error):  # no fault of the model's
                raise
            return str({"error": message_of(error)}), True
        return mask_observation(storable(_result_text(result))), False


def _arguments_model(
    function: Callable[..., Any], name: str, parameters: Mapping[str, inspect.Parameter]
) -> type[BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    # The fields go under aliases, since pydantic keeps some names for itself.
    fields: dict[str, Any] = {
        f"field{index}": (
            Annotated[hints.get(each.name, Any), Field(alias=each.name)],
            ... if each.default is each.empty else each.default,
        )
        for index, each in enumerate(parameters.values())
    }
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields)


def _result_text(result: object) -> str:
    """TRL leaves a list to the chat template, which joins blocks of text and prints any other list."""
    if isinstance(result, list) and result and all(map(_is_text_block, result)):
        return "".join(block["text"] for block in result)
    return str(result)


def _is_text_block(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"type", "text"} and value["type"] == "text"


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
