"""From each API's messages to OpenAI's."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .fields import Record, as_text, decoded, is_null
from .types import Message

_CALLS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "environment", "env", "exit"], "user"),
    **dict.fromkeys(["assistant", "gpt", "ai", "agent", "model", *_CALLS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response"], "tool"),
}
_BLOCKS = ("tool_use", "server_tool_use", "tool_result", "thinking")
_MEDIA = re.compile("image|audio|video|file|document|redacted")
_ROLE_LINE = re.compile(r"(?:^|(?<=</tool_call>))(system|user|assistant|tool)(?:\r?\n|\Z)", re.MULTILINE)
_RESPONSE = re.compile(r"<tool_response>\s?(.*?)\s?(?:</tool_response>|\Z)", re.DOTALL)


def are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def convert(raw: list[Any], prompt: int = 0) -> list[Message]:
    """The first `prompt` messages are known not to be the agent's, whatever their roles."""
    messages: list[Message] = []
    begun = False
    unanswered = []
    for number, each in enumerate(map(decoded, raw), 1):
        try:
            converted = list(_convert(each))
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
        # SWE-agent, Inspect, AgentGym and ATIF each have their own mark for a message that was given.
        marked = each.get("is_demo") or each.get("source") == "input" or each.get("loss") is False
        given = number <= prompt or (not begun and (marked or each.get("is_copied_context")))
        for message in converted:
            if given and message["role"] in ("assistant", "tool"):
                calls = [as_text(call["function"]) for call in message.get("tool_calls", [])]
                message = {"role": "user", "content": "\n".join(filter(None, [message["content"], *calls]))}
            elif message["role"] == "assistant":
                begun = True
                unanswered = []
                if each.get("from") in _CALLS and messages and messages[-1]["role"] == "assistant":
                    calls = [*messages[-1].get("tool_calls", []), *message.get("tool_calls", [])]
                    if not message["content"]:  # ShareGPT splits one reply into its text and its calls
                        message = messages.pop() | {"tool_calls": calls}
                for index, call in enumerate(message.get("tool_calls", [])):
                    call["id"] = call["id"] or f"call_{number}_{index}"
                    unanswered.append(call["id"])
            elif message["role"] == "tool" and unanswered:
                message.setdefault("tool_call_id", unanswered.pop(0))
            messages.append(message)
    return messages


def without_blocks(messages: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Convert a live loop's Anthropic messages as those of a log are. Other messages stay as they are."""
    plain: list[Mapping[str, Any]] = []
    for message in messages:
        plain += _convert(dict(message)) if _is_anthropic(message) else [message]
    return plain


def _is_anthropic(message: Mapping[str, Any]) -> bool:
    usage = message.get("usage")
    if isinstance(usage, dict) and "output_tokens" in usage:
        return True
    parts = message.get("content")
    return isinstance(parts, list) and any(isinstance(p, dict) and p.get("type") in _BLOCKS for p in parts)


def _convert(raw: Any) -> Iterator[Message]:
    speaker = raw.get("role") or raw.get("from") if isinstance(raw, dict) else None
    if not speaker:
        raise ValueError(f"must be an object with a `role`, not {raw!r:.60}")
    role = _ROLES.get(str(speaker).strip().lower())
    if not role:
        raise ValueError(f"has the role {speaker!r:.30}; the roles are system, user, assistant and tool")
    content = _first_given(raw, ("content", "value", "text", "parts"))
    calls = [*_listed(decoded(raw.get("tool_calls"))), *_listed(raw.get("function_call"))]
    if speaker in _CALLS and isinstance(decoded(content), dict | list):  # ShareGPT's calls are its text
        calls = _listed(decoded(content))
        content = None
    text, thinking, used, results = _parts(content)
    for result in results:
        yield from _convert(result | {"role": "tool", "tool_call_id": result.get("tool_use_id")})
    if results and not text and role != "assistant":
        return
    message: Message = {"role": role, "content": text}
    if role == "assistant":
        if calls or used:
            message["tool_calls"] = [_call(call) for call in calls or used]
        thinking = _parts(raw.get("reasoning_content") or raw.get("reasoning"))[0] or thinking
        if thinking:
            message["reasoning_content"] = thinking
        tokens = _tokens(raw)
        if tokens is not None:
            message["usage"] = {"completion_tokens": tokens}
    else:
        if role == "tool":
            message |= {key: as_text(raw[key]) for key in ("tool_call_id", "name") if raw.get(key)}
        error = raw.get("error")
        if error or raw.get("is_error"):
            message["is_error"] = True
            if isinstance(error, dict) and not text:  # Inspect keeps the words here
                message["content"] = as_text(error.get("message", error))
    yield message


def _first_given(fields: dict[str, Any], keys: tuple[str, ...], default: Any = None) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), default)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if is_null(value) else [value]


def _parts(content: Any) -> tuple[str | None, str, list[Any], list[Any]]:
    """The text, the reasoning, the tool calls and the tool results."""
    if not isinstance(content, list):
        text = None if content != "" and is_null(content) else as_text(content)
        return text, "", [], []
    texts = []
    thoughts = []
    calls = []
    results = []
    for part in content:
        block = part if isinstance(part, dict) else {"text": part}
        kind = str(block.get("type"))
        if kind.endswith("tool_use"):
            calls.append(block)
        elif kind == "tool_result":
            results.append(block)
        elif kind in ("thinking", "reasoning"):
            thought = block.get("summary") if block.get("redacted") else block.get(kind) or block.get("text")
            thoughts.append(as_text(thought or ""))
        elif not _MEDIA.search(kind):
            texts.append(as_text(part if block.get("text") is None else block["text"]))
    text = "".join(texts) if texts or not calls else None
    return text, "".join(thoughts), calls, results


def _call(raw: Any) -> dict[str, Any]:
    call = decoded(raw)
    function = call["function"] if isinstance(call, dict) and isinstance(call.get("function"), dict) else call
    if not isinstance(function, dict):
        raise ValueError(f"has a tool call that is not an object: {raw!r:.60}")
    name = function.get("name") or function.get("function_name") or function.get("function") or ""
    arguments = _first_given(function, ("arguments", "input", "args"), default={})
    return {
        "id": as_text(call.get("id") or call.get("tool_call_id") or ""),
        "type": "function",
        "function": {"name": as_text(name), "arguments": as_text(arguments)},
    }


def _tokens(raw: dict[str, Any]) -> int | None:
    usage = raw.get("usage")
    if not usage and raw.get("extra"):  # mini-SWE-agent keeps the whole response there
        usage = Record(raw).get("extra.response.usage")
    if not isinstance(usage, dict):
        return None
    for key in ("completion_tokens", "output_tokens"):
        count = usage.get(key)
        if is_null(count):
            continue
        if not re.fullmatch(r"\d+(\.0)?", str(count)):
            raise ValueError(f"has {count!r:.30} as its count of tokens")
        return int(float(str(count)))
    return None


def unflatten(text: str, role: str) -> list[Message]:
    """Split decoded text at its role lines, which are what is left of a chat template. `role` opens it."""
    pieces = [role, *_ROLE_LINE.split(text.replace("<|im_start|>", "\n").replace("<|im_end|>", ""))]
    messages = []
    for speaker, piece in zip(pieces[::2], map(str.strip, pieces[1::2]), strict=True):
        if speaker != "assistant" and piece.startswith("<tool_response>"):
            messages += [{"role": "tool", "content": result} for result in _RESPONSE.findall(piece)]
        elif piece:
            messages.append({"role": speaker, "content": piece})
    return messages


def without_echoes(messages: list[Message]) -> list[Message]:
    """Drop the second copy of a lone observation. Parallel tool calls may well have equal results."""
    return messages[:2] + [
        message
        for reply, answer, message in zip(messages, messages[1:], messages[2:], strict=False)
        if not (message["role"] == "user" and message == answer and _has_one_answer(reply))
    ]


def _has_one_answer(reply: Message) -> bool:
    calls = len(reply.get("tool_calls", [])) or (reply["content"] or "").count("<tool_call>")
    return reply["role"] == "assistant" and calls < 2
