"""Reads the requests and replies of OpenAI's three APIs for text as chat messages."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..transcripts.types import Message

Json = dict[str, Any]


class UngatedError(Exception):
    """No turn can be seen in a request. The error's text says why, and quotes nothing of the request."""


class Reply(NamedTuple):
    choices: list[Message]
    whole: bool
    tokens: int | None = None
    """This counts all the choices together."""
    failed: bool = False
    """Whether an error came in place of any text. A stream's status is sent before its error is known."""


class Dialect(NamedTuple):
    read_request: Callable[[Json], list[Message]]
    read_reply: Callable[[list[Json]], Reply]
    """It takes the events of a stream, or the one object of a plain response."""


def dialect_of(path: str) -> Dialect | None:
    path = path.rstrip("/")
    if path.endswith("/chat/completions"):
        return Dialect(lambda request: request["messages"], _read_completion)
    if path.endswith("/completions"):
        return Dialect(_read_prompt, _read_completion)
    if path.endswith("/responses"):
        return Dialect(_read_input, _read_response)
    return None


def _read_prompt(request: Json) -> list[Message]:
    prompt = request["prompt"]
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if not isinstance(prompt, str):
        raise UngatedError("their prompt is a batch, or token ids")
    return [{"role": "user", "content": prompt}]


def _read_completion(events: list[Json]) -> Reply:
    deltas: dict[int, list[Json]] = defaultdict(list)
    ended = set()
    tokens = None
    for event in events:
        if event.get("usage"):
            tokens = event["usage"].get("completion_tokens")
        for place, choice in enumerate(event.get("choices") or ()):
            index = choice.get("index", place)
            delta = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            deltas[index].append(delta)
            if choice.get("finish_reason") or choice.get("message"):
                ended.add(index)
    choices = [_join(deltas[index]) for index in sorted(deltas)]
    failed = not choices and any(event.get("error") for event in events)
    return Reply(choices, whole=0 < len(ended) == len(choices), tokens=tokens, failed=failed)


def _join(deltas: list[Json]) -> Message:
    """Put one message together from its deltas."""
    content: list[Any] = []
    thoughts = []
    for delta in deltas:
        text = delta.get("content") or delta.get("refusal")
        if text:
            content += text if isinstance(text, list) else [text]
        thought = delta.get("reasoning_content") or delta.get("reasoning")
        if thought:
            thoughts.append(thought)
    joined = "".join(content) if all(isinstance(each, str) for each in content) else content
    return {
        "role": "assistant",
        "content": joined or None,
        "reasoning_content": thoughts,
        "tool_calls": _join_tool_calls(deltas),
    }


def _join_tool_calls(deltas: list[Json]) -> list[Json]:
    calls: dict[object, Json] = {}
    for delta in deltas:
        parts = delta.get("tool_calls") or []
        if not parts and delta.get("function_call"):  # the API's older form
            parts = [{"function": delta["function_call"]}]
        for part in parts:
            # The parts of one call share its index or its id. With neither, each part of a whole message is a
            # new call, and each part of a stream continues the last one.
            if part.get("index") is not None:
                key = part["index"]
            elif part.get("id"):
                key = part["id"]
            else:
                key = len(calls) if len(deltas) == 1 else next(reversed(calls), 0)
            call = calls.setdefault(key, {"id": "", "name": "", "arguments": ""})
            function = part.get("function") or part.get("custom") or {}
            arguments = function.get("arguments") or function.get("input") or ""
            call["id"] = call["id"] or part.get("id")
            call["name"] = call["name"] or function.get("name")
            call["arguments"] = call["arguments"] + arguments if isinstance(arguments, str) else arguments
    return list(calls.values())


def _read_input(request: Json) -> list[Message]:
    if request.get("conversation") or request.get("background"):
        raise UngatedError("with `conversation` or `background`, the turns do not all pass through the proxy")
    messages: list[Message] = []
    if request.get("instructions"):
        messages.append({"role": "system", "content": request["instructions"]})
    if request.get("previous_response_id"):
        # This stands for the history that the upstream keeps, and tells equal inputs of two turns apart.
        messages.append({"role": "assistant", "content": None, "id": request["previous_response_id"]})
    items = request.get("input") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    return messages + [_read_item(item) for item in items]


def _read_item(item: Json) -> Message:
    kind = item.get("type") or "message"
    if kind == "message":
        return item
    if kind.endswith(("_output", "_response")):
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        return {"role": "assistant", "reasoning_content": "".join(part["text"] for part in parts)}
    arguments = item.get("arguments") or item.get("input") or item.get("action")
    function = {"name": item.get("name") or kind, "arguments": arguments}
    call = {"id": item.get("call_id") or item.get("id"), "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def _read_response(events: list[Json]) -> Reply:
    last = events[-1].get("response", events[-1])
    if last.get("output") and last.get("status") != "in_progress":
        message = _join([_read_item(item) for item in last["output"]])
        return Reply([message], whole=True, tokens=(last.get("usage") or {}).get("output_tokens"))
    # The stream was cut off.
    texts = [event["delta"] for event in events if event.get("type") == "response.output_text.delta"]
    if texts:
        return Reply([_join([{"content": text} for text in texts])], whole=False)
    return Reply([], whole=False, failed=bool(last.get("error")) or last.get("type") == "error")
