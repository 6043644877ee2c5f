"""Finds calls to tools in a reply's text, by their syntax, so that an argument may quote any tag."""

import json
import re
from typing import Any, NamedTuple

_OPENING = re.compile(r"<tool_call>\s*+")
_CLOSING = re.compile(r"\s*+</tool_call>")
_OBJECT = re.compile(r'\{\s*+"')
# How Qwen3.5, GLM, MiniMax and DeepSeek write a value, which they do not escape.
_VALUE_TAG = r"[^<>/\s]{0,10}(?:parameter|arg_value)\b[^<>]*+>"
_VALUE = re.compile(rf"<{_VALUE_TAG}(?P<value>(?:(?!</?{_VALUE_TAG}).)*+)</{_VALUE_TAG}", re.DOTALL)
_FUNCTION_TAG = re.compile(r"<function=[^<>]*+>|</function>")


class TaggedCall(NamedTuple):
    start: int
    end: int
    fields: dict[str, Any]


def tagged_calls(text: str) -> list[TaggedCall]:
    """Return each JSON object that stands between `<tool_call>` tags, with the place of the whole call."""
    calls: list[TaggedCall] = []
    for opening in _OPENING.finditer(text):
        if calls and opening.start() < calls[-1].end:
            continue
        fields, end = _object_at(text, opening.end())
        closing = _CLOSING.match(text, end)
        if fields is not None and closing:
            calls.append(TaggedCall(start=opening.start(), end=closing.end(), fields=fields))
    return calls


def without(text: str, calls: list[TaggedCall], filler: str = "") -> str:
    """Return the text with each character of the calls replaced by the filler."""
    for call in reversed(calls):
        text = text[: call.start] + filler * (call.end - call.start) + text[call.end :]
    return text


def argument_spans(text: str) -> list[range]:
    """Return the places of all JSON objects and tagged values, inside which a tag can only be a quotation."""
    spans = [range(*value.span("value")) for value in _VALUE.finditer(text)]
    end = 0
    for opening in _OBJECT.finditer(text):
        if opening.start() >= end:
            _, end = _object_at(text, opening.start())
            spans.append(range(opening.start(), end))
    return spans


def unread_part(call: str | dict[str, Any], arguments: object) -> str | None:
    """Tell the model of any part of its call that is neither the name nor the `arguments` that were read.

    The tool would otherwise run with its defaults in place of that part.
    """
    if isinstance(call, str) and call.lstrip().startswith("<function="):
        rest = _FUNCTION_TAG.sub("", _VALUE.sub("", call)).strip()
        return f"a call could not be read ({rest!r:.60} is not a whole parameter)" if rest else None
    fields = _object_at(call.strip(), 0)[0] if isinstance(call, str) else call
    if fields is None or fields == arguments:  # some formats have the name outside the object
        return None
    # OpenAI's `id` and `type` may come with the arguments. Without those, they may be arguments themselves.
    known = ("name", "id", "type") if arguments in fields.values() else ("name",)
    for key, value in fields.items():
        if key not in known and value != arguments:
            return f"a call could not be read (it has the unknown key {key!r:.60})"
    return None


def _object_at(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    """Return the JSON object that starts there and its end, or None and the start."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start
    return (value, end) if isinstance(value, dict) else (None, start)
