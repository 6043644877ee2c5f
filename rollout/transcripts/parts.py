"""Reads the content of a message: text, a list of typed parts, or a tool's structured result."""

import math
import re
from typing import Any, Literal, NamedTuple

import numpy as np

from .fields import decoded
from .objects import Fields, fields_of, first_given, given_keys, is_list, json_text, name_of

_Kind = Literal["text", "reasoning", "call", "result", "media"]

_TEXT = ("text", "content", "refusal")
_THOUGHT = ("thinking", "reasoning", "text", "content", "summary")
_ARGUMENTS = ("arguments", "input", "args", "action", "actions", "operation", "code", "queries")
_CALL_ID = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")
_RESULT = ("content", "response", "result", "output")
_TEXT_FIELDS = {
    "text",
    "annotations",
    "citations",
    "cache_control",
    "logprobs",
    "meta",
    "_meta",
    "id",
    "index",
}
_MEDIA = re.compile(r"(^|_)(image|audio|video|file|document|redacted|screenshot|blob|uri|upload)(_|$)")
_MEDIA_LINKS = ("image_url", "file_id", "file_data", "file_url", "base64", "modality")
_WRAPPERS: dict[str, _Kind] = {
    **dict.fromkeys(["functionCall", "function_call", "toolUse"], "call"),
    **dict.fromkeys(["functionResponse", "function_response", "toolResult"], "result"),
    **dict.fromkeys(["inlineData", "inline_data", "fileData", "file_data"], "media"),
}
"""The parts of Gemini and Bedrock have no `type`, and are known by the key that holds them."""


class Content(NamedTuple):
    text: str | None
    reasoning: str = ""
    calls: tuple[Fields, ...] = ()
    results: tuple[Fields, ...] = ()
    """The tool results among the parts, each with the fields of a tool's message."""


def read_content(content: Any, *, is_result: bool = False) -> Content:
    """With `is_result`, the content is whatever a tool returned, and is JSON unless it is plainly parts."""
    if isinstance(content, str):
        return Content(json_text(content))
    if content is None or (isinstance(content, float) and math.isnan(content)):
        return Content(None)
    listed = is_list(content) and not _is_picture(content)
    parts: Any = content if listed else [content]
    if is_result or not listed:
        kinds = [_kind_in_result(part) for part in parts]
        # A bare link may be a row too, so it decides nothing.
        telling = {kind for part, kind in zip(parts, kinds, strict=True) if not _is_bare_link(part)}
        are_parts = "media" in telling or (bool(telling) and all(kinds))
    else:
        kinds = [_kind_of(part) for part in parts]
        are_parts = any(kinds) or all(isinstance(part, str) for part in parts)
    if not are_parts:
        return Content(json_text(content))
    texts = []
    thoughts = []
    calls = []
    results = []
    for part, kind in zip(parts, kinds, strict=True):
        fields = fields_of(part)
        if kind == "text":
            texts.append(json_text(first_given(fields, _TEXT, default="")))
        elif kind == "reasoning":
            thoughts.append(thought_of(fields))
        elif kind == "call":
            calls.append(_unwrapped(fields))
        elif kind == "result":
            results.append(result_of(_unwrapped(fields)))
        elif kind is None:
            texts.append(json_text(part))
    return Content(
        text="".join(texts) if texts or not calls else None,
        reasoning="".join(thoughts),
        calls=tuple(calls),
        results=tuple(results),
    )


def text_of(content: Any) -> str:
    """Return the text of a message's content. An image has none."""
    return content if isinstance(content, str) else read_content(content).text or ""


def is_part(value: Any) -> bool:
    return _kind_of(value) is not None


def thought_of(reasoning: Any) -> str:
    """Return the text of a part or an item of reasoning, or of a list of them."""
    if is_list(reasoning):
        return "".join(map(thought_of, reasoning))
    if isinstance(reasoning, str):
        return json_text(reasoning)
    fields = fields_of(reasoning)
    for key in ("summary",) if fields.get("redacted") else _THOUGHT:
        thought = "" if fields.get(key) is None else thought_of(fields[key])
        if thought:
            return thought
    return ""


def read_call(raw: Any) -> dict[str, Any]:
    """Return a tool call in the form of Chat Completions. Its id is empty if it has none."""
    call = fields_of(decoded(raw))
    if not call:
        raise ValueError(f"has a tool call that is not an object: {raw!r:.60}")
    function = fields_of(first_given(call, ("function", "custom", "server_tool_call"))) or call
    # A tool that is built into the Responses API is named by its item's type.
    name = first_given(function, ("name", "function_name", "toolName", "function", "type"), default="")
    return {
        "id": json_text(first_given(call, _CALL_ID, default="")),
        "type": "function",
        "function": {
            "name": json_text(name),
            "arguments": json_text(first_given(function, _ARGUMENTS, default={})),
        },
    }


def result_of(part: Fields) -> Fields:
    """Return a part or an item that holds a tool's result as the fields of a tool's message."""
    return {
        "tool_call_id": first_given(part, _CALL_ID),
        "name": part.get("name"),
        "content": first_given(part, _RESULT),
        "is_error": part.get("is_error") or part.get("isError"),
        "status": part.get("status"),
    }


def _kind_of(part: Any) -> _Kind | None:
    if _is_picture(part):
        return "media"
    fields = fields_of(part)
    kind = name_of(fields.get("type")).replace("-", "_")
    if not kind:
        return _untyped_kind(fields)
    if kind in ("text", "input_text", "output_text", "refusal"):
        return "text" if not fields.keys().isdisjoint(_TEXT) else None
    if kind in ("thinking", "reasoning"):
        return "reasoning"
    if kind.endswith(("tool_use", "tool_call")):
        return "call"
    if kind.endswith(("tool_result", "tool_call_response")):
        return "result"
    return "media" if _MEDIA.search(kind) and _holds_media(fields, kind) else None


def _kind_in_result(part: Any) -> _Kind | None:
    """A row of a tool's result may have a `type` or a `text` too, so a part must have no other fields."""
    kind = _kind_of(part)
    fields = fields_of(part)
    if kind == "text":
        return kind if "type" in fields and given_keys(fields) - {"type"} <= _TEXT_FIELDS else None
    if kind == "result":
        return kind if first_given(_unwrapped(fields), _RESULT) is not None else None
    return kind if kind == "media" else None


def _holds_media(part: Fields, kind: str) -> bool:
    """Tell an attachment from a row that describes one, as a search or the listing of a folder returns."""
    if first_given(part, _MEDIA_LINKS) is not None or isinstance(part.get("data"), str | bytes):
        return True
    if fields_of(part.get("source")) or fields_of(part.get(kind)):
        return True
    if kind in ("file", "document"):
        return given_keys(part) <= {"type", "url"}
    return part.get(kind) is not None or given_keys(part) <= {"type", "url", "path"}


def _is_bare_link(part: Any) -> bool:
    fields = fields_of(part)
    is_inline = name_of(fields.get("url")).startswith("data:")
    return "type" in fields and given_keys(fields) <= {"type", "url", "path"} and not is_inline


def _is_picture(value: Any) -> bool:
    """Whether it is an array of pixels, or an image of PIL's."""
    if isinstance(value, np.ndarray):
        return value.ndim > 1 and value.dtype.kind in "uif"
    return type(value).__module__.startswith("PIL.")


def _untyped_kind(fields: Fields) -> _Kind | None:
    given = given_keys(fields)
    for key in given & _WRAPPERS.keys():
        return _WRAPPERS[key]
    if given - {"thought", "thought_signature", "thoughtSignature"} == {"text"}:
        return "reasoning" if fields.get("thought") else "text"
    return None


def _unwrapped(part: Fields) -> Fields:
    return fields_of(first_given(part, tuple(_WRAPPERS))) or part
