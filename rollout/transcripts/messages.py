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
    begun, unanswered = False, []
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
                begun, unanswered = True, []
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
    """For a live loop: messages with Anthropic's blocks become what they would in a log. Others stay."""
    plain: list[Mapping[str, Any]] = []
    for message in messages:
        parts = content if isinstance(content := message.get("content"), list) else ()
        blocks = any(isinstance(part, dict) and part.get("type") in _BLOCKS for part in parts)
        counted = isinstance(usage := message.get("usage"), dict) and "output_tokens" in usage
        plain += _convert(dict(message)) if blocks or counted else [message]
    return plain


def _convert(raw: Any) -> Iterator[Message]:
    if not isinstance(raw, dict) or not (speaker := raw.get("role") or raw.get("from")):
        raise ValueError(f"must be an object with a `role`, not {raw!r:.60}")
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise ValueError(f"has the role {speaker!r:.30}; the roles are system, user, assistant and tool")
    content = next(
        (raw[key] for key in ("content", "value", "text", "parts") if raw.get(key) is not None), None
    )
    calls = [*_listed(decoded(raw.get("tool_calls"))), *_listed(raw.get("function_call"))]
    if speaker in _CALLS and isinstance(called := decoded(content), dict | list):
        content, calls = None, _listed(called)
    text, thinking, used, results = _parts(content)
    for result in results:
        yield from _convert(result | {"role": "tool", "tool_call_id": result.get("tool_use_id")})
    if results and not text and role != "assistant":
        return
    message: Message = {"role": role, "content": text}
    if role == "assistant":
        if calls or used:
            message["tool_calls"] = [_call(call) for call in calls or used]
        if thinking := _parts(raw.get("reasoning_content") or raw.get("reasoning"))[0] or thinking:
            message["reasoning_content"] = thinking
        if (tokens := _tokens(raw)) is not None:
            message["usage"] = {"completion_tokens": tokens}
    else:
        if role == "tool":
            message |= {key: as_text(raw[key]) for key in ("tool_call_id", "name") if raw.get(key)}
        if (error := raw.get("error")) or raw.get("is_error"):
            message["is_error"] = True
            if isinstance(error, dict) and not text:  # Inspect keeps the words here
                message["content"] = as_text(error.get("message", error))
    yield message


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_null(value) else [value]


def _parts(content: Any) -> tuple[str | None, str, list[Any], list[Any]]:
    """The text, the reasoning, the tool calls and the tool results."""
    if not isinstance(content, list):
        return None if content != "" and is_null(content) else as_text(content), "", [], []
    texts, thoughts, calls, results = [], [], [], []
    for part in content:
        block = part if isinstance(part, dict) else {"text": part}
        if (kind := str(block.get("type"))).endswith("tool_use"):
            calls.append(block)
        elif kind == "tool_result":
            results.append(block)
        elif kind in ("thinking", "reasoning"):
            thought = block.get("summary") if block.get("redacted") else block.get(kind) or block.get("text")
            thoughts.append(as_text(thought or ""))
        elif not _MEDIA.search(kind):
            texts.append(as_text(part if block.get("text") is None else block["text"]))
    return "".join(texts) if texts or not calls else None, "".join(thoughts), calls, results


def _call(raw: Any) -> dict[str, Any]:
    call = decoded(raw)
    function = call["function"] if isinstance(call, dict) and isinstance(call.get("function"), dict) else call
    if not isinstance(function, dict):
        raise ValueError(f"has a tool call that is not an object: {raw!r:.60}")
    name = function.get("name") or function.get("function_name") or function.get("function") or ""
    arguments = next((function[k] for k in ("arguments", "input", "args") if function.get(k) is not None), {})
    return {
        "id": as_text(call.get("id") or call.get("tool_call_id") or ""),
        "type": "function",
        "function": {"name": as_text(name), "arguments": as_text(arguments)},
    }


def _tokens(raw: dict[str, Any]) -> int | None:
    usage = raw.get("usage") or (raw.get("extra") and Record(raw).get("extra.response.usage"))
    if not isinstance(usage, dict):
        return None
    count = next(
        (usage[k] for k in ("completion_tokens", "output_tokens") if not is_null(usage.get(k))), None
    )
    if count is not None and not re.fullmatch(r"\d+(\.0)?", str(count)):
        raise ValueError(f"has {count!r:.30} as its count of tokens")
    return None if count is None else int(float(count))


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
