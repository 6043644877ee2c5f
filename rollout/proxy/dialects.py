"""Knows which paths are gated, and where the requests of each API keep their messages."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..transcripts.messages import read_messages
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
    find_messages: Callable[[Json], list[Any]]
    read_reply: Callable[[Iterable[Json]], Reply]
    """It takes the events of a stream, or the one object of a plain response."""

    def read_request(self, fields: Json, earlier: Request | None = None) -> Request:
        """Read a request. Most only append to the episode's `earlier` one, which is then not read again."""
        sent = self.find_messages(fields)
        known = Request(messages=[], sent=[])
        # New items could join a reply at the earlier request's end.
        can_reuse = earlier and earlier.messages and earlier.messages[-1]["role"] != "assistant"
        if earlier and can_reuse and sent[: len(earlier.sent)] == earlier.sent:
            known = earlier
        new = read_messages(sent, start=len(known.sent), any_role=True)
        return Request(messages=known.messages + [message for message, _ in new], sent=sent)


def dialect_of(path: str) -> Dialect | None:
    path = path.rstrip("/")
    if path.endswith("/chat/completions"):
        return Dialect(_find_messages, read_completion)
    if path.endswith("/completions"):
        return Dialect(_find_prompt, read_completion)
    if path.endswith("/responses"):
        return Dialect(_find_input, read_response)
    if path.endswith("/messages") and "/threads/" not in path:  # that is OpenAI's Assistants API
        return Dialect(_find_messages, read_message)
    return None


def _find_messages(fields: Json) -> list[Any]:
    return [*_system(fields.get("system")), *_objects(fields["messages"])]


def _find_prompt(fields: Json) -> list[Any]:
    prompt = fields["prompt"]
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if not isinstance(prompt, str):
        raise UnreadableError("its prompt is a batch, or token ids")
    return [{"role": "user", "content": prompt}]


def _find_input(fields: Json) -> list[Any]:
    if fields.get("conversation") or fields.get("background"):
        raise UnreadableError(
            "with `conversation` or `background`, the turns do not all pass through the proxy"
        )
    messages = _system(fields.get("instructions"))
    if fields.get("previous_response_id"):
        # This stands for the history that the upstream keeps. The id tells equal inputs of two turns apart.
        messages.append({"role": "assistant", "reasoning_content": fields["previous_response_id"]})
    items = fields.get("input") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    return messages + _objects(items)


def _system(content: Any) -> list[Json]:
    return [{"role": "system", "content": content}] if content else []


def _objects(messages: Any) -> list[Json]:
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise UnreadableError("its messages are not a list of objects")
    return messages
