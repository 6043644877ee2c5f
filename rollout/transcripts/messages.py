"""Reads the messages of every API, for the gate, the log reader and the proxy.

The result is always in the form of OpenAI's Chat Completions, in which one assistant message is one reply.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .fields import Record, as_text, decoded, is_null
from .objects import Fields, fields_of, first_given, given_keys, is_list, json_text, name_of
from .parts import is_part, read_call, read_content, result_of, text_of, thought_of
from .types import Message
from .usage import generated_tokens

_CALLS = ("function_call", "tool_call")
_RESULTS = ("function_response", "tool_response", "tool_result", "function_call_output")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "environment", "env", "exit"], "user"),
    **dict.fromkeys(["assistant", "gpt", "ai", "agent", "model", "bot", "chatbot", *_CALLS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", *_RESULTS], "tool"),
}
_CONTENT = ("content", "value", "text", "parts", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
_USAGE = ("usage", "usage_metadata", "usageMetadata")
_NOTICES = (
    "compaction",
    "compaction_trigger",
    "configuration_update",
    "current_time_reminder",
    "mcp_list_tools",
    "reasoning_deadline",
)
"""These items of the Responses API are neither the model's words nor an answer to them."""
_ITEM_IDS = ("msg_", "rs_", "fc_", "ws_", "fs_", "ci_", "ig_", "mcp", "lsh")
_RESULT_IDS = ("fco_", "ctco_")
"""An item that is given only by its id is a part of a reply, unless the id begins like a tool's result."""
_ROLE_LINE = re.compile(r"(?:^|(?<=</tool_call>))(system|user|assistant|tool)(?:\r?\n|\Z)", re.MULTILINE)
_RESPONSE = re.compile(r"<tool_response>\s?(.*?)\s?(?:</tool_response>|\Z)", re.DOTALL)


class Placed(NamedTuple):
    message: Message
    position: int
    """The index of the raw message that it came from, or of the last of them."""


class Reply(NamedTuple):
    text: str
    """The reasoning, the content and the tool calls."""
    action: str
    """The tool calls, or else what follows `Action:`."""
    length: int
    """The number of characters."""


class _Piece(NamedTuple):
    message: Message
    partial: bool = False
    """Whether it is only a part of a reply, as an item of the Responses API is."""


def convert(raw: Sequence[Any], prompt: int = 0, *, any_role: bool = False) -> list[Message]:
    """Read messages, Responses items and whole responses, as dicts or as a client's objects.

    The first `prompt` of them are known not to be the agent's, whatever their roles. An unknown role is
    refused, since in a log it may be the agent's. With `any_role`, it is read as the user's.
    """
    messages = []
    unanswered = []
    for message, position in read_messages(raw, prompt=prompt, any_role=any_role):
        if message["role"] == "assistant":
            for index, call in enumerate(message.get("tool_calls", [])):
                call["id"] = call["id"] or f"call_{position + 1}_{index}"
            unanswered = [call["id"] for call in message.get("tool_calls", [])]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    return messages


def read_messages(
    raw: Sequence[Any], *, start: int = 0, prompt: int = 0, any_role: bool = False
) -> list[Placed]:
    """Do the work of `convert` from the index `start` on, and make up no ids for tool calls."""
    placed: list[Placed] = []
    begun = start > 0
    last_was_partial = False
    for position in range(start, len(raw)):
        each = decoded(raw[position])
        given = position < prompt or (not begun and _is_marked_as_given(fields_of(each)))
        try:
            pieces = list(_read(each, any_role))
        except ValueError as error:
            raise ValueError(f"message {position + 1} {error}") from None
        for message, partial in pieces:
            if given:
                message = _as_given(message)
            elif message["role"] == "assistant":
                begun = True
                if (partial or last_was_partial) and placed and placed[-1].message["role"] == "assistant":
                    message = joined([placed.pop().message, message])
            last_was_partial = partial
            placed.append(Placed(message, position))
    return placed


def read_turn(reply: Any, observations: Iterable[Any]) -> list[Message]:
    """Read one turn, in which a reply or an observation may also be a bare content.

    The result has one assistant message, and whatever comes before it came before the reply.
    """
    raw = []
    for each in (list(reply) or [""]) if is_list(reply) else [reply]:
        if each is None or isinstance(each, str):
            raw.append({"role": "assistant", "content": each})
        elif is_part(each) and not _is_message(each):
            raw.append({"role": "assistant", "content": [each]})
        else:
            raw.append(each)
    for each in observations:
        raw.append(each if _is_message(each) else {"role": "tool", "content": each})
    messages = [message for message, _ in read_messages(raw, any_role=True)]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise ValueError(f"the reply must be the assistant's message or its text, not {reply!r:.60}")
    answers = [message for message in messages[replies[0] :] if message["role"] != "assistant"]
    return [*messages[: replies[0]], joined([messages[index] for index in replies]), *answers]


def are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    is_item = first.get("type") in ("reasoning", "item_reference") or {"type", "call_id"} <= first.keys()
    return is_item or "role" in first or {"from", "value"} <= first.keys()


def read_reply(message: Fields) -> Reply:
    """Return what the gate reads in an assistant message that has been converted."""
    content = message.get("content") or ""
    called = ""
    for call in message.get("tool_calls") or ():
        called += call["function"]["name"] + call["function"]["arguments"]
    parts = [part for part in (message.get("reasoning_content"), content, called) if part]
    action = called or content.rpartition("Action:")[2]
    return Reply(text="\n".join(parts), action=action, length=sum(map(len, parts)))


def prompt_of(messages: Iterable[Fields]) -> str:
    """Join the messages before the first reply. A system message tells nothing, as all tasks share it."""
    return " ".join(text_of(each.get("content")) for each in messages if each["role"] != "system")


def joined(replies: list[Message]) -> Message:
    """Put one reply together from its converted pieces."""
    texts = [each["content"] for each in replies if each["content"] is not None]
    counts = [each["usage"]["completion_tokens"] for each in replies if "usage" in each]
    return _reply(
        text="".join(texts) if texts else None,
        reasoning="".join(each.get("reasoning_content", "") for each in replies),
        calls=[call for each in replies for call in each.get("tool_calls", [])],
        tokens=sum(counts) if counts else None,
    )


def _read(raw: Any, any_role: bool) -> Iterator[_Piece]:
    # Most messages are only a role and a text, and the gate reads them between two turns.
    is_simple = type(raw) is dict and len(raw) == 2 and type(raw.get("content")) is str
    if is_simple and raw.get("role") in ("user", "assistant", "tool"):
        yield _Piece({"role": _ROLES[raw["role"]], "content": as_text(raw["content"])})
        return
    if is_list(raw):
        for each in raw:
            yield from _read(each, any_role)
        return
    fields = fields_of(raw)
    speaker = _speaker(fields)
    if speaker:
        if speaker not in _ROLES and not any_role:
            raise ValueError(f"has the role {speaker!r:.30}; the roles are system, user, assistant and tool")
        yield from _read_message(fields, speaker)
        return
    kind = _item_kind(fields)
    if kind:
        yield _read_item(fields, kind)
        return
    inside = _inside(fields)
    if inside is not None:
        yield from _read_response(fields, inside, any_role)
        return
    other_type = name_of(fields.get("type"))
    if other_type not in _NOTICES and not (any_role and other_type and not is_part(fields)):
        raise ValueError(f"must be an object with a `role`, not {raw!r:.60}")


def _speaker(fields: Fields) -> str:
    speaker = name_of(fields.get("role")) or name_of(fields.get("from"))
    if not speaker and name_of(fields.get("type")) in ("system", "human", "ai", "tool"):  # LangChain
        speaker = "" if "data" in fields else fields["type"]
    return speaker.strip().lower()


def _item_kind(fields: Fields) -> str | None:
    """Tell apart the items of the Responses API that have no role."""
    kind = name_of(fields.get("type"))
    if kind.endswith(("_output", "_response", "tool_result")):
        return "result"
    if kind.endswith(("_call", "_request")) or kind == "program":
        return "call"
    if kind == "reasoning":
        return kind
    if kind == "item_reference" or (given_keys(fields) == {"id"} and isinstance(fields["id"], str)):
        return "result" if str(fields.get("id")).startswith(_RESULT_IDS) else "reference"
    return None


def _inside(fields: Fields) -> list[Any] | None:
    """Return the messages or the items of a whole response, or None if this is not one."""
    choices = first_given(fields, ("choices", "candidates"))
    if is_list(choices):
        inside = []
        for choice in map(fields_of, choices[:1]):
            message = first_given(choice, ("message", "content"), default={"content": choice.get("text")})
            inside.append({**fields_of(message), "role": "assistant"})
        return inside
    if is_list(fields.get("output")):
        return list(fields["output"])
    for key in ("message", "data"):  # one choice of a completion, and a message that LangChain has stored
        if _speaker(fields_of(fields.get(key))):
            return [fields[key]]
    return None


def _read_response(response: Fields, inside: list[Any], any_role: bool) -> Iterator[_Piece]:
    messages = [message for message, _ in read_messages(inside, any_role=any_role)]
    messages = messages or [_reply(text="")]
    replies = [message for message in messages if message["role"] == "assistant"]
    tokens = _tokens(response)
    # A harness may keep a whole episode as one response, whose count then fits none of its replies.
    if tokens is not None and len(replies) == 1:
        replies[0]["usage"] = {"completion_tokens": tokens}
    return map(_Piece, messages)


def _read_item(item: Fields, kind: str) -> _Piece:
    if kind == "result":
        return _Piece(_result(result_of(item)))
    reply = _reply(
        text=None,
        reasoning=thought_of(item) if kind == "reasoning" else "",
        calls=[read_call(item)] if kind == "call" else [],
        tokens=_tokens(item),
    )
    return _Piece(reply, partial=True)


def _read_message(fields: Fields, speaker: str) -> list[_Piece]:
    role = _ROLES.get(speaker, "user")
    raw_content = first_given(fields, _CONTENT)
    content = read_content(raw_content, is_result=role == "tool" and fields.get("parts") is None)
    if role != "assistant" and (content.calls or content.reasoning):  # rows that only look like parts
        content = read_content(raw_content, is_result=True)
    results = [_Piece(_result(result)) for result in content.results]
    if role != "assistant":
        if results and not content.text:
            return results
        return [*results, _Piece(_answer(fields, role, content.text))]

    text = content.text
    calls = [*_listed(decoded(fields.get("tool_calls"))), *_listed(fields.get("function_call"))]
    # An Anthropic message has the type of a Responses item too, but it says why it stopped.
    partial = fields.get("type") == "message" and "stop_reason" not in fields and "usage" not in fields
    if speaker in _CALLS and isinstance(decoded(raw_content), dict | list):
        # ShareGPT splits one reply into its text and its calls, which are the text of a message of their own.
        calls = _listed(decoded(raw_content))
        text = None
        partial = True
    reasoning = ""
    for key in _REASONING:
        if not reasoning and key in fields:
            reasoning = thought_of(fields[key])
    reply = _reply(
        text=text,
        reasoning=reasoning or content.reasoning,
        calls=[read_call(call) for call in calls or content.calls],
        tokens=_tokens(fields),
    )
    # The results of tools that ran on the server are inside the reply, but the model did not write them.
    return [_Piece(reply, partial), *results]


def _reply(
    *, text: str | None, reasoning: str = "", calls: list[Any] | None = None, tokens: int | None = None
) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message["reasoning_content"] = reasoning
    if tokens is not None:
        message["usage"] = {"completion_tokens": tokens}
    return message


def _result(fields: Fields) -> Message:
    return _answer(fields, "tool", read_content(fields["content"], is_result=True).text)


def _answer(fields: Fields, role: str, text: str | None) -> Message:
    message: Message = {"role": role, "content": text}
    if role == "tool":
        for key in ("tool_call_id", "name"):
            if not is_null(fields.get(key)):
                message[key] = json_text(fields[key])
    error = fields.get("error")
    if _is_set(error) or _is_set(fields.get("is_error")) or fields.get("status") in ("error", "failed"):
        message["is_error"] = True
        if fields_of(error) and not text:  # Inspect keeps the words here
            message["content"] = json_text(fields_of(error).get("message", error))
    return message


def _tokens(fields: Fields) -> int | None:
    usage = first_given(fields, _USAGE)
    if not usage and isinstance(fields.get("extra"), dict):  # mini-SWE-agent keeps the whole response there
        usage = Record(fields["extra"]).get("response.usage")
    return None if usage is None else generated_tokens(usage)


def _is_message(value: Any) -> bool:
    """Tell messages from a tool's structured result, whose rows may have a `role` or an `id` of their own."""
    if is_list(value):
        return len(value) > 0 and all(map(_is_message, value))
    fields = fields_of(value)
    if _speaker(fields) in _ROLES:
        return not fields.keys().isdisjoint((*_CONTENT, *_REASONING, "tool_calls", "function_call"))
    if _speaker(fields):
        return {"role", "content"} <= fields.keys()
    kind = _item_kind(fields)
    if kind == "reasoning":
        return "summary" in fields
    if kind:
        has_items_id = "type" in fields and str(fields.get("id")).startswith(_ITEM_IDS)
        return has_items_id or first_given(fields, ("call_id", "tool_use_id")) is not None
    inside = _inside(fields)
    if inside is None:
        return False
    return first_given(fields, ("model", "object", "finish_reason", *_USAGE)) is not None


def _is_marked_as_given(fields: Fields) -> bool:
    """SWE-agent, ATIF, Inspect and AgentGym each have their own mark for an example in the prompt."""
    copied = _is_set(fields.get("is_demo")) or _is_set(fields.get("is_copied_context"))
    return copied or fields.get("source") == "input" or fields.get("loss") is False


def _as_given(message: Message) -> Message:
    if message["role"] in ("system", "user"):
        return message
    calls = [json_text(call["function"]) for call in message.get("tool_calls", [])]
    return {"role": "user", "content": "\n".join(filter(None, [message["content"], *calls]))}


def _is_set(flag: Any) -> bool:
    """In a table, a flag that only some messages have is NaN in the others."""
    return not is_null(flag) and bool(flag)


def _listed(value: Any) -> list[Any]:
    if is_list(value):
        return list(value)
    return [] if is_null(value) else [value]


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
