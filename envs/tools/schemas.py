"""Describes a tool to the model as transformers' `get_json_schema` does, and so as TRL and chat templates do.

That function refuses a whole tool for one parameter that has no description, or a type that it does not know.
So it is asked about each parameter alone, and pydantic describes those that it refuses.
"""

import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def pydantic_schema(arguments: type[BaseModel]) -> Schema:
    return arguments.model_json_schema(schema_generator=_Untitled)


def tool_schema(function: Callable[..., Any], name: str, arguments: Schema) -> Schema:
    """Return the tool's schema. `arguments` is pydantic's schema of those that the model passes."""
    from transformers.utils.chat_template_utils import parse_google_format_docstring  # slow to import

    summary, descriptions, returns = parse_google_format_docstring((inspect.getdoc(function) or "").strip())
    hints = get_type_hints(function)
    properties = {}
    for parameter, fallback in arguments["properties"].items():
        description = (descriptions or {}).get(parameter)
        converted = None
        # A pydantic `Field` may describe and bound a parameter that the docstring leaves out.
        if description is not None or "description" not in fallback:
            converted = _convert(hints.get(parameter, Any), description)
        if converted is None:
            converted = fallback | ({"description": description} if description else {})
        properties[parameter] = converted

    parameters = {"type": "object", "properties": properties}
    if "required" in arguments:
        parameters["required"] = arguments["required"]
    if "$defs" in arguments and "#/$defs/" in str(properties):
        parameters["$defs"] = arguments["$defs"]
    about: Schema = {"name": name, "description": summary, "parameters": parameters}
    returned = _convert(hints["return"], None) if "return" in hints else None
    if returned is not None:
        about["return"] = returned | ({} if returns is None else {"description": returns})
    return {"type": "function", "function": about}


def _convert(hint: Any, description: str | None) -> Schema | None:
    """Return transformers' schema of one parameter, or None if it has none for the type."""
    from transformers.utils.chat_template_utils import TypeHintParsingException, get_json_schema

    def stand_in(value: Any) -> None: ...

    stand_in.__annotations__ = {"value": hint}
    stand_in.__doc__ = f"A tool.\n\nArgs:\n    value: {description or 'None.'}"
    try:
        schema = get_json_schema(stand_in)["function"]["parameters"]["properties"]["value"]
    except (TypeHintParsingException, ValueError):  # the latter for `(choices: ...)` that are not JSON
        return None
    if not description:
        del schema["description"]
    return schema
