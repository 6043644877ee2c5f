"""The requests and the replies of OpenAI's three APIs for text, as chat messages."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..transcripts.types import Message

Json = dict[str, Any]


class UngatedError(Exception):
    """A request in which no turn can be seen. Its text says why, and quotes nothing of the request."""


class Reply(NamedTuple):
    choices: list[Message]
    whole: bool
    tokens: int | None = None
    """Of all the choices together."""
    failed: bool = False
    """An error in place of any text. A stream's status is sent before the error is known."""


class Dialect(NamedTuple):
    messages: Callable[[Json], list[Message]]
    reply: Callable[[list[Json]], Reply]
    """From the events of a stream, or from the one object of a plain response."""


def dialect_of(path: str) -> Dialect | None:
    return next((each for end, each in _DIALECTS.items() if path.rstrip("/").endswith(end)), None)


def _prompt(request: Json) -> list[Message]:
    prompt = request["prompt"]
    prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    if not isinstance(prompt, str):
        raise UngatedError("their prompt is a batch, or token ids")
    return [{"role": "user", "content": prompt}]


def _completion(events: list[Json]) -> Reply:
    pieces: dict[int, list[Json]] = defaultdict(list)
    ended, tokens = set(), None
    for event in events:
        if usage := event.get("usage"):
            tokens = usage.get("completion_tokens")
        for place, choice in enumerate(event.get("choices") or ()):
            index = choice.get("index", place)
            pieces[index].append(
                choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            )
            if choice.get("finish_reason") or choice.get("message"):
                ended.add(index)
    choices = [_joined(pieces[index]) for index in sorted(pieces)]
    failed = not choices and any(event.get("error") for event in events)
    return Reply(choices, 0 < len(ended) == len(choices), tokens, failed)


def _joined(pieces: list[Json]) -> Message:
    """One message from its deltas. A tool call's pieces share its `index`."""
    content: list[Any] = []
    thinking, calls = [], {}
    for piece in pieces:
        if text := piece.get("content") or piece.get("refusal"):
            content += text if isinstance(text, list) else [text]
        if thought := piece.get("reasoning_content") or piece.get("reasoning"):
            thinking.append(thought)
        older = piece.get("function_call")
        for part in piece.get("tool_calls") or ([{"function": older}] if older else ()):
            key = part.get("index")
            if key is None:
                key = part.get("id") or (len(calls) if len(pieces) == 1 else next(reversed(calls), 0))
            call = calls.setdefault(key, {"id": "", "name": "", "arguments": ""})
            function = part.get("function") or part.get("custom") or {}
            arguments = function.get("arguments") or function.get("input") or ""
            call["id"], call["name"] = call["id"] or part.get("id"), call["name"] or function.get("name")
            call["arguments"] = call["arguments"] + arguments if isinstance(arguments, str) else arguments
    whole = "".join(content) if all(isinstance(each, str) for each in content) else content
    message = {"role": "assistant", "content": whole or None, "reasoning_content": thinking}
    return message | {"tool_calls": list(calls.values())}


def _input(request: Json) -> list[Message]:
    if request.get("conversation") or request.get("background"):
        raise UngatedError("with `conversation` or `background`, the turns do not all pass through the proxy")
    items, earlier = request.get("input") or [], request.get("previous_response_id")
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    # It stands for the history that the upstream keeps, and tells equal inputs of two turns apart.
    messages += [{"role": "assistant", "content": None, "id": earlier}] if earlier else []
    return messages + (
        [{"role": "user", "content": items}] if isinstance(items, str) else [*map(_item, items)]
    )


def _item(item: Json) -> Message:
    kind, call = item.get("type") or "message", item.get("call_id")
    if kind == "message":
        return item
    if kind.endswith(("_output", "_response")):
        return {"role": "tool", "tool_call_id": call, "content": item.get("output")}
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        return {"role": "assistant", "reasoning_content": "".join(part["text"] for part in parts)}
    arguments = item.get("arguments") or item.get("input") or item.get("action")
    function = {"name": item.get("name") or kind, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": call or item.get("id"), "function": function}]}


def _response(events: list[Json]) -> Reply:
    last = events[-1].get("response", events[-1])
    if not last.get("output") or last.get("status") == "in_progress":  # the stream was cut off
        texts = [each for each in events if each.get("type") == "response.output_text.delta"]
        if texts:
            return Reply([_joined([{"content": each["delta"]} for each in texts])], whole=False)
        return Reply([], whole=False, failed=bool(last.get("error")) or last.get("type") == "error")
    tokens = (last.get("usage") or {}).get("output_tokens")
    return Reply([_joined([*map(_item, last["output"])])], True, tokens)


_DIALECTS = {
    "/chat/completions": Dialect(lambda request: request["messages"], _completion),
    "/completions": Dialect(_prompt, _completion),
    "/responses": Dialect(_input, _response),
}
