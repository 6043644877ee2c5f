"""Knows which paths are gated, and where the requests of each API keep their messages."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..transcripts.messages import convert
from ..transcripts.types import Message
from .errors import UnreadableError
from .replies import Json, Reply, read_completion, read_message, read_response

GATED = "chat completions, completions, responses and Anthropic's messages"


class Request(NamedTuple):
    messages: list[Message]
    """These are in the form that `read_transcripts` gives, so a gate sees the same live as in logs."""
    sent: list[Any]
    """The same messages as the agent sent them, with their images."""

    def key(self) -> int:
        """Requests that differ only in how they sample ask for the same turn, and get the same key."""
        return hash(tuple(hash(str(value)) for message in self.sent for value in message.values()))


class Dialect(NamedTuple):
    read_request: Callable[[Json], Request]
    read_reply: Callable[[Iterable[Json]], Reply]
    """It takes the events of a stream, or the one object of a plain response."""


def dialect_of(path: str) -> Dialect | None:
    path = path.rstrip("/")
    if path.endswith("/chat/completions"):
        return Dialect(_read_messages, read_completion)
    if path.endswith("/completions"):
        return Dialect(_read_prompt, read_completion)
    if path.endswith("/responses"):
        return Dialect(_read_input, read_response)
    if path.endswith("/messages") and "/threads/" not in path:  # that is OpenAI's Assistants API
        return Dialect(_read_messages, read_message)
    return None


def _read_messages(fields: Json) -> Request:
    return _request(fields["messages"], system=fields.get("system"))


def _read_prompt(fields: Json) -> Request:
    prompt = fields["prompt"]
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if not isinstance(prompt, str):
        raise UnreadableError("its prompt is a batch, or token ids")
    return _request([{"role": "user", "content": prompt}], system=None)


def _read_input(fields: Json) -> Request:
    if fields.get("conversation") or fields.get("background"):
        raise UnreadableError(
            "with `conversation` or `background`, the turns do not all pass through the proxy"
        )
    items = fields.get("input") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    request = _request(items, system=fields.get("instructions"))
    if fields.get("previous_response_id"):
        # This stands for the history that the upstream keeps, and tells equal inputs of two turns apart.
        earlier = {"role": "assistant", "content": None, "id": fields["previous_response_id"]}
        place = 1 if fields.get("instructions") else 0
        request.messages.insert(place, earlier)
        request.sent.insert(place, earlier)
    return request


def _request(messages: Any, *, system: Any) -> Request:
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise UnreadableError("its messages are not a list of objects")
    if system:
        messages = [{"role": "system", "content": system}, *messages]
    return Request(messages=convert(messages, any_role=True), sent=messages)
