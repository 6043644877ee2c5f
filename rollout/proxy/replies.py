"""Puts a reply together from the events of its stream, for each API.

The official clients' accumulators are not used, since OpenAI's takes several milliseconds for a short stream,
and trusts each `index`. The tests compare the results with theirs.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..transcripts.limits import MOST_REQUEST_VALUES, parse_json
from ..transcripts.messages import joined, read_messages
from ..transcripts.parts import thought_of
from ..transcripts.types import Message
from ..transcripts.usage import generated_tokens

Json = dict[str, Any]


class Reply(NamedTuple):
    choices: list[Message]
    """It is empty if nothing like a reply has come, or if the proxy cannot read it."""
    whole: bool
    tokens: int | None = None
    """This counts all the choices together."""
    failed: bool = False
    """Whether it ended in an error. A stream's status is sent before its error is known."""


def _as_message(pieces: list[Json]) -> Message:
    """Read one reply. The results of tools that the upstream ran may lie between its pieces."""
    read = read_messages(pieces, any_role=True)
    return joined([message for message, _ in read if message["role"] == "assistant"])


def _is_error(event: Json) -> bool:
    return bool(event.get("error")) or "error" in (event.get("type"), event.get("object"))


def _most_tokens(tokens: int | None, usage: Any) -> int | None:
    """A stream may report its count many times. The counts are totals, and a late one may be a blank 0."""
    try:
        count = generated_tokens(usage) if usage else None
    except ValueError:  # the reply is still good, and is counted by its length
        count = None
    return tokens if count is None else max(count, tokens or 0)


# Chat completions and completions.


def read_completion(events: Iterable[Json]) -> Reply:
    choices: dict[int, _Choice] = defaultdict(_Choice)
    tokens = None
    failed = False
    for event in events:
        failed = failed or _is_error(event)
        # Groq and Moonshot each have their own place for the usage of a stream.
        usage = event.get("usage") or (event.get("x_groq") or {}).get("usage")
        for place, part in enumerate(event.get("choices") or ()):
            choices[place if part.get("index") is None else part["index"]].add(part)
            failed = failed or part.get("finish_reason") == "error"
            usage = usage or part.get("usage")
        if usage:
            tokens = _most_tokens(tokens, usage)
    return Reply(
        choices=[choices[index].message() for index in sorted(choices)],
        whole=bool(choices) and all(choice.ended for choice in choices.values()),
        tokens=tokens,
        failed=failed,
    )


@dataclass
class _Call:
    index: int | None
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    """The pieces of its arguments."""

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)

    def is_complete(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            parse_json(self.arguments, most_values=MOST_REQUEST_VALUES)
        except ValueError:
            return False
        return True


class _Choice:
    def __init__(self) -> None:
        self.ended = False
        self._whole: Json | None = None
        self._content: list[Any] = []
        self._thoughts: list[str] = []
        self._calls: list[_Call] = []
        self._latest: dict[int | str | None, _Call] = {}
        """The call that each index and each id last went to."""

    def add(self, part: Json) -> None:
        # A few servers send the whole message so far beside each delta, or once more at the end.
        if part.get("message") and not part.get("delta"):
            self._whole = part["message"]
            self.ended = True
            return
        self.ended = self.ended or bool(part.get("finish_reason"))
        delta = part.get("delta") or {"content": part.get("text")}
        text = delta.get("content") or delta.get("refusal")
        if text:
            self._content += text if isinstance(text, list) else [text]
        thought = delta.get("reasoning_content") or delta.get("reasoning") or delta.get("reasoning_details")
        if thought:
            self._thoughts.append(thought if isinstance(thought, str) else thought_of(thought))
        for call in delta.get("tool_calls") or ():
            self._add_to_call(call)
        if delta.get("function_call") and not delta.get("tool_calls"):  # the API's older form
            self._add_to_call({"function": delta["function_call"]})

    def message(self) -> Message:
        if self._whole:
            whole = _as_message([self._whole | {"role": "assistant"}])
            if not is_blank(whole) or not (self._content or self._thoughts or self._calls):
                return whole
        plain = all(isinstance(each, str) for each in self._content)
        message = {
            "role": "assistant",
            "content": ("".join(self._content) or None) if plain else self._content,
            "reasoning_content": "".join(self._thoughts),
            "tool_calls": [
                {"id": call.id, "function": {"name": call.name, "arguments": call.arguments or "{}"}}
                for call in self._calls
                if not self._is_trailing_name(call)
            ],
        }
        return _as_message([message])

    def _is_trailing_name(self, call: _Call) -> bool:
        """A server that repeats the name in each part may do so once more after the arguments."""
        if call.id or call.pieces:
            return False
        return any(each.pieces and (each.index, each.name) == (call.index, call.name) for each in self._calls)

    def _add_to_call(self, part: Json) -> None:
        function = part.get("function") or part.get("custom") or {}
        name = function.get("name") or ""
        piece = function.get("arguments") or function.get("input") or ""
        if not isinstance(piece, str):
            piece = json.dumps(piece, ensure_ascii=False)
        index = part.get("index")
        call_id = part.get("id") or ""
        call = self._continued(index=index, call_id=call_id, name=name, piece=piece)
        if call is None:
            if not (call_id or name or piece):
                return
            call = _Call(index=index, id=call_id)
            self._calls.append(call)
        call.id = call.id or call_id
        self._latest[index] = call
        self._latest[call.id] = call
        if name != call.name:  # a name may be sent in pieces, or again with each part
            call.name += name
        if piece.lstrip().startswith("{") and call.is_complete():
            # Either `{}` only holds the place of the arguments, or they are being sent again.
            if piece.strip() == "{}":
                return
            call.pieces.clear()
        if piece:
            call.pieces.append(piece)

    def _continued(self, *, index: int | None, call_id: str, name: str, piece: str) -> _Call | None:
        """Return the call that a part belongs to, or None if it begins one.

        Servers leave out the index, give every call the index 0, or make up a new id for each part.
        """
        call = self._latest.get(index)
        named = self._latest.get(call_id) if call_id else None
        if named and (index is None or index == named.index):
            call = named
        if not name:
            # Only a part without a name or an id, which follows an unfinished call, can have a stray index.
            last = self._calls[-1] if self._calls else None
            if call is None and last and last.name and not call_id and not last.is_complete():
                return last
            return call
        if call is None or not call.name:
            return call
        same_id = call_id == call.id
        if call_id and call.id and not same_id:
            in_the_middle = name == call.name and call.pieces and not piece.lstrip().startswith("{")
            return call if in_the_middle and not call.is_complete() else None
        if not call.is_complete():
            return call
        is_repeat = name == call.name and (not piece or call.arguments in (piece, "{}"))
        return call if is_repeat and call_id and same_id else None


def is_blank(message: Message) -> bool:
    return not (message.get("content") or message.get("reasoning_content") or message.get("tool_calls"))


# The Responses API.

_RESPONSE_DELTAS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thought",
    "response.reasoning_summary_text.delta": "thought",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}


def read_response(events: Iterable[Json]) -> Reply:
    response: Json = {}
    items: dict[int, Json] = {}
    deltas: dict[tuple[int, str], list[str]] = defaultdict(list)
    done = set()
    whole = False
    failed = False
    for event in events:
        kind = event.get("type")
        index = event.get("output_index") or 0
        if kind in _RESPONSE_DELTAS:
            deltas[index, _RESPONSE_DELTAS[kind]].append(event["delta"])
        elif kind in ("response.output_item.added", "response.output_item.done"):
            items[index] = event["item"]
            if kind.endswith("done"):
                done.add(index)
        elif kind is None and "output" in event:
            response = event
            whole = True
        elif "response" in event:
            response = event["response"]
            whole = kind in ("response.completed", "response.incomplete")
        failed = failed or _is_error(event) or kind == "response.failed"

    for (index, what), pieces in deltas.items():
        if index not in done:
            items[index] = _unfinished_item(items.get(index, {}), what, "".join(pieces))
    # Some servers leave the output out of the last event, since its items have been sent.
    output = response.get("output") if whole else None
    output = output or [items[index] for index in sorted(items)]
    return Reply(
        choices=[_as_message(output)] if output or whole else [],
        whole=whole,
        tokens=_most_tokens(None, response.get("usage")),
        failed=failed or _is_error(response) or response.get("status") in ("failed", "cancelled"),
    )


def _unfinished_item(item: Json, what: str, text: str) -> Json:
    if what == "text":
        return {"type": "message", "role": "assistant", "content": text}
    if what == "thought":
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}
    return item | {what: text}


# Anthropic's messages.

_BLOCK_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def read_message(events: Iterable[Json]) -> Reply:
    blocks: dict[int, Json] = {}
    deltas: dict[tuple[int, str], list[str]] = defaultdict(list)
    places: dict[int, int] = {}  # the latest block of each index, since a gateway may give them all 0
    last_place = -1
    tokens = None
    whole = False
    failed = False
    for event in events:
        kind = event.get("type")
        index = event.get("index") or 0
        if kind == "content_block_delta":
            name = _BLOCK_DELTAS.get(event["delta"].get("type"))
            if name:
                deltas[places.get(index, index), name].append(event["delta"][name])
        elif kind == "content_block_start":
            last_place = max(index, last_place + 1)
            places[index] = last_place
            blocks[last_place] = event["content_block"]
        elif kind == "message_start":  # its count of tokens is only a placeholder
            blocks = dict(enumerate(event["message"].get("content") or ()))
        elif kind in ("message_delta", "message_stop"):
            whole = whole or kind == "message_stop" or bool(event["delta"].get("stop_reason"))
        elif "content" in event:
            blocks = dict(enumerate(event["content"] or ()))
            whole = True
        tokens = _most_tokens(tokens, event.get("usage"))
        failed = failed or _is_error(event)

    for (index, name), pieces in deltas.items():
        block = blocks.setdefault(index, {"type": name})
        text = "".join(pieces)
        if name != "partial_json":
            block[name] = (block.get(name) or "") + text
        elif text.strip():
            block["input"] = _tool_input(text)
    content = [blocks[index] for index in sorted(blocks)]
    choices = [_as_message([{"role": "assistant", "content": content}])] if content or whole else []
    return Reply(choices, whole=whole, tokens=tokens, failed=failed)


def _tool_input(text: str) -> Any:
    """Parse a tool's input, so that it reads the same as in a plain response. It may have been cut off."""
    try:
        return parse_json(text, most_values=MOST_REQUEST_VALUES)
    except ValueError:
        return text
