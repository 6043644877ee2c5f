"""Knows which paths are gated, and where the requests of each API keep their messages."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..transcripts.limits import LimitError
from ..transcripts.messages import read_messages
from ..transcripts.types import Message
from .errors import UnreadableError
from .memory import Footprint
from .replies import Json, Reply, read_completion, read_message, read_response

GATED = "chat completions, completions, responses and Anthropic's messages"
LONGEST_REQUEST_TEXT = 16_000_000
"""The characters in a request's messages, without images. That is about 4 million tokens."""


class Request(NamedTuple):
    messages: list[Message]
    """These are in the form that `read_transcripts` gives, so a gate sees the same live as in logs."""
    sent: list[Any]
    """The same messages as the agent sent them, with their images."""
    key: int = 0
    """Requests that differ only in how they sample ask for the same turn, and get the same key."""
    footprint: Footprint = Footprint()
    """That of `sent`."""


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
        added = sent[len(known.sent) :]
        footprint = known.footprint.plus(added)
        if footprint.characters > LONGEST_REQUEST_TEXT:
            raise LimitError(f"its messages are over the limit of {LONGEST_REQUEST_TEXT:,} characters")
        key = known.key
        for message in added:
            # JSON is ASCII, so an emoji beside an image does not make the copy four times as large.
            values = [each if isinstance(each, str) else json.dumps(each) for each in message.values()]
            key = hash((key, *values))
        new = read_messages(sent, start=len(known.sent), any_role=True)
        return Request(
            messages=known.messages + [message for message, _ in new],
            sent=known.sent + added,  # the earlier copies share their texts with the transcript
            key=key,
            footprint=footprint,
        )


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
