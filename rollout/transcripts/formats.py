"""Recognises which tool wrote a record, and finds the messages in it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .fields import REWARDS, Record, decoded, is_null
from .messages import are_messages, unflatten

MESSAGES = {"messages": "chat messages", "conversations": "conversations", "traj": "tau-bench"}
"""Fields that can mean nothing else, so that anything but messages in them is damage."""
PAIRS = (("prompt", "completion"), ("prompt", "response"), ("input", "output"))
_INSPECT_TASK = "inspect_task"
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}


class Found(NamedTuple):
    format: str
    field: str
    """Where the messages were, for a person."""
    messages: Any
    prompt: int = 0
    """How many of them were given to the agent."""
    tasks: tuple[str, ...] = ()
    rewards: tuple[str, ...] = ()
    """Like `tasks`, fields to try before the usual ones."""
    failed: bool = False
    """Whether the harness failed, so that the reward says nothing about the agent."""
    scope: str = ""
    """What the task's id is unique within."""


def records(place: str, value: Any, messages: str | None) -> Iterator[tuple[str, Any]]:
    """The episodes in one top-level value: itself, or those of the list that it is or wraps."""
    items = _listed_records(value, messages)
    if items is None:
        yield place, value
        return
    prefix = "" if place in ("", "line 1") else f"{place}, "
    for number, item in enumerate(items, 1):
        yield f"{prefix}record {number}", item


def _listed_records(value: Any, messages: str | None) -> list[Any] | None:
    """Return the records that a value lists, or None if it is a single record."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not are_messages(value) else None
    if isinstance(value.get("eval"), dict) and "plan" in value:  # Inspect's log
        samples = _as_list(value.get("samples") or [], "samples")
        return [as_record(each).fields | {_INSPECT_TASK: value["eval"].get("task")} for each in samples]
    if _is_episode(value, messages):
        return None
    items = []
    for field in value.values():
        if isinstance(field, list) and any(_is_episode(item, messages) for item in field):
            items += field
    return items or None


def as_record(value: Any) -> Record:
    if are_messages(value):
        return Record({"messages": value})
    return Record(value if isinstance(value, dict) else {})


def _is_episode(value: Any, messages: str | None) -> bool:
    try:
        return find(as_record(value), messages) is not None
    except ValueError:  # a damaged one, which is reported when its place is known
        return True


def find(record: Record, named: str | None) -> Found | None:
    """Find a record's messages and recognise its format. Return None if it has no messages."""
    if _INSPECT_TASK in record.fields:
        return _inspect(record, named or "messages")
    steps = record.get("steps")
    if named in (None, "steps") and isinstance(steps, list) and "ATIF" in str(record.get("schema_version")):
        return Found("Harbor ATIF", "'steps'", [message for step in steps for message in _atif(step)])
    field = named or record.first(MESSAGES)
    for given, generated in PAIRS:
        found = _pair(record, given, generated) if field in (None, generated) else None
        if found:
            return found
    field = field or _field_of_messages(record)
    if not field or not record.has(field):
        return None
    value = record.get(field)
    name = MESSAGES.get(field, "chat messages")
    messages = [] if is_null(value) and record.get("error") else _as_list(value, field)
    if field == "history" and record.has("trajectory"):
        name = "SWE-agent"
    elif field == "conversations":
        name = "ShareGPT" if are_messages(messages) and "from" in messages[0] else "AgentGym"
    elif "mini-swe" in str(record.get("trajectory_format")):
        name = "mini-SWE-agent"
    system = record.get("system")
    if system and are_messages(messages) and messages[0].get("role") != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Found(name, repr(field), messages, failed=field == "traj" and bool(record.get("info.error")))


def _as_list(value: Any, field: str) -> list[Any]:
    messages = decoded(value)
    if not isinstance(messages, list):
        raise ValueError(f"{field!r} must be a list of messages, or one as valid JSON, not {value!r:.60}")
    return messages


def _field_of_messages(record: Record) -> str | None:
    fields = [
        name for name, each in record.fields.items() if name != "prompt" and are_messages(decoded(each))
    ]
    if len(fields) > 1:
        raise ValueError(f"{fields[0]!r} and {fields[1]!r} both hold messages; say which with --messages")
    if not fields and record.first(REWARDS):  # an episode may have ended before its first message
        fields = [
            name for name in ("trajectory", "history", "conversation") if decoded(record.get(name)) == []
        ]
    return fields[0] if fields else None


def _pair(record: Record, given: str, generated: str) -> Found | None:
    if not (record.has(given) and record.has(generated)):
        return None
    # A config may have an input and an output too, and a log may have them beside its real messages.
    if generated != "completion" and not are_messages(decoded(record.get(generated))):
        scored = record.first([*REWARDS, "gts", "step"]) or "\nassistant" in str(record.get(given))
        if not scored or _field_of_messages(record) not in (None, given):
            return None
    prompt = _side(record, given, "user")
    reply = _side(record, generated, "assistant")
    name = "verl" if given == "input" else "verifiers"
    failed = not is_null(record.get("error") or None)
    return Found(name, f"{given!r} and {generated!r}", prompt + reply, prompt=len(prompt), failed=failed)


def _side(record: Record, field: str, role: str) -> list[Any]:
    value = record.get(field)
    if is_null(value) or value == "[]":
        return []
    if isinstance(value, str) and not value.startswith(('[{"role"', "[{'role'", '[{"content"')):
        inner = decoded(value)
        return inner if are_messages(inner) else unflatten(value, role)
    return _as_list(value, field)


def _atif(step: Any) -> Iterator[Any]:
    if not isinstance(step, dict):
        raise ValueError(f"a step must be an object, not {step!r:.60}")
    yield step | {"role": step.get("source"), "content": step.get("message"), "usage": step.get("metrics")}
    for result in _as_list(Record(step).get("observation.results") or [], "observation.results"):
        call, content = (as_record(result).get(key) for key in ("source_call_id", "content"))
        role = "tool" if call or step.get("tool_calls") else "user"
        yield {"role": role, "tool_call_id": call, "content": content}


def _inspect(record: Record, field: str) -> Found:
    # A message has no count of tokens, but the event of the model's call that made it does.
    calls = [event for event in map(as_record, record.get("events") or []) if event.get("event") == "model"]
    usage = {call.get("output.choices.0.message.id"): call.get("output.usage") for call in calls}
    messages = [
        each | {"usage": usage.get(each["id"])} if isinstance(each, dict) and each.get("id") else each
        for each in _as_list(record.get(field), field)
    ]
    scores = record.get("scores") or {}
    # As top-level fields, the graded values are found even where a scorer's name has a dot.
    graded = {f"scores.{name}.value": as_record(score).get("value") for name, score in scores.items()}
    record.fields |= {name: _GRADES.get(str(value), value) for name, value in graded.items()}
    return Found(
        format="Inspect",
        field=repr(field),
        messages=messages,
        tasks=("id",),
        rewards=tuple(graded),
        failed=bool(record.get("error")),
        scope=str(record.get(_INSPECT_TASK)),
    )
