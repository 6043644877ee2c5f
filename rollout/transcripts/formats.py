"""Recognises which tool wrote a record, and finds the messages in it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import harbor, verifiers
from .fields import MESSAGES, REWARDS, TASKS, Record, as_id, as_list, decoded, is_null
from .files import naming
from .messages import are_messages, convert, unflatten
from .rewards import trl_columns

PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("input", "output"),
    ("responses_create_params.input", "response.output"),
    ("request.input", "response.output"),
    ("input", "response.output"),
)
"""The fields of what was given to the agent, and of what followed."""
TRL = "TRL"
_INSPECT_TASK = "inspect_task"
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_SPAN_OUTPUT = "gen_ai.output.messages"
_EARLIER = "earlier_outputs"
_VERL_PADDING = re.compile(r"pad[0-9a-f_-]*")
_VERL_KEY = re.compile(r"(.+_\d+)_(\d+)")
"""A row's `uid` is that of its group, its rollout's number, and the number of the rollout's output."""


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
    groups: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()
    terms: dict[str, float | None] | None = None
    """The numbers whose sum is the reward, if no one field has it."""
    failed: bool = False
    """Whether the harness failed, so that the reward says nothing about the agent."""
    scope: str = ""
    """What the task's id is unique within."""


def records(values: Iterable[tuple[str, Any]], messages: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the episodes among a file's values. A value may be one, list several, or be a part of one."""
    held: list[tuple[str, Any]] = []
    for outer, value in values:
        for place, item in _unwrapped(outer, value, messages):
            if held and not _continues(held[-1][1], item):
                yield _joined(held)
                held = []
            held.append((place, item))
    if held:
        yield _joined(held)


def is_padding(record: Record) -> bool:
    """Return whether it is one of the rows with which verl fills a batch."""
    return bool(_VERL_PADDING.fullmatch(str(record.get("uid")))) and record.has("output")


def _continues(row: Any, following: Any) -> bool:
    """Return whether two rows of verl's dump are outputs of one rollout, as after a change of context."""
    if not all(isinstance(each, dict) and "output" in each for each in (row, following)):
        return False
    key = _VERL_KEY.fullmatch(str(row.get("uid")))
    return bool(key and "gts" in row and following.get("uid") == f"{key[1]}_{int(key[2]) + 1}")


def _joined(rows: list[tuple[str, Any]]) -> tuple[str, Any]:
    """The last output of a rollout has its reward."""
    place, _ = rows[0]
    *earlier, last = (row for _, row in rows)
    return place, last | {_EARLIER: earlier} if earlier else last


def _unwrapped(place: str, value: Any, messages: str | None) -> Iterator[tuple[str, Any]]:
    with naming(place):
        items = _listed_records(value, messages)
    prefix = "" if place in ("", "line 1") else f"{place}, "
    if items is None:
        placed = [(place, value)]
    else:
        placed = ((f"{prefix}record {number}", item) for number, item in enumerate(items, 1))
    for inner, item in placed:
        is_traced = isinstance(item, dict) and verifiers.is_episode(item)
        with naming(inner):
            parts = verifiers.traces_of(item) if is_traced else [item]
        for number, part in enumerate(parts, 1):
            yield f"{inner}, trace {number}" if len(parts) > 1 else inner, part


def _listed_records(value: Any, messages: str | None) -> list[Any] | None:
    """Return the records that a value lists, or None if it is a single record."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not are_messages(value) else None
    if isinstance(value.get("eval"), dict) and "plan" in value:  # Inspect's log
        samples = as_list(value.get("samples") or [], "samples")
        return [as_record(each).fields | {_INSPECT_TASK: value["eval"].get("task")} for each in samples]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _table_rows(list(map(str, value["columns"])), value["data"])
    if _is_episode(value, messages):
        return None
    items = []
    for field in value.values():
        if isinstance(field, list) and any(_is_episode(item, messages) for item in field):
            items += field
    return items or None


def _table_rows(columns: list[str], data: list[Any]) -> list[dict[str, Any]]:
    """Read a table as W&B saves it, or as pandas does with `orient="split"`."""
    rows = []
    for number, cells in enumerate(data, 1):
        if not isinstance(cells, list) or len(cells) != len(columns):
            raise ValueError(f"row {number} of the table must have a cell for each of {len(columns)} columns")
        row = dict(zip(columns, cells, strict=True))
        # verl puts a step's samples side by side, as input_1, output_1, score_1, input_2 and so on.
        samples = [name.removeprefix("input") for name in columns if re.fullmatch(r"input_\d+", name)]
        samples = [each for each in samples if f"output{each}" in row and f"score{each}" in row]
        for each in samples:
            sample = {name: row[name + each] for name in ("input", "output", "score")}
            rows.append(sample | {"step": row.get("step")})
        if not samples:
            rows.append(row)
    return rows


def as_record(value: Any) -> Record:
    if are_messages(value):
        return Record({"messages": value})
    return Record(value if isinstance(value, dict) else {})


def _is_episode(value: Any, messages: str | None) -> bool:
    if isinstance(value, dict) and verifiers.is_episode(value):
        return True
    try:
        return find(as_record(value), messages) is not None
    except ValueError:  # a damaged one, which is reported when its place is known
        return True


def find(record: Record, named: str | None) -> Found | None:
    """Find a record's messages and recognise its format. Return None if it has no messages."""
    if _INSPECT_TASK in record.fields:
        return _inspect(record, named or "messages")
    if named in (None, "steps") and harbor.is_trajectory(record):
        return Found(
            format="Harbor ATIF",
            field="'steps'",
            messages=list(harbor.messages_of(record.get("steps"))),
            rewards=harbor.reward_fields(record),
            failed=record.get("error") is True,
        )
    if named in (None, "nodes") and verifiers.is_trace(record):
        return _trace(record)
    if not named and _SPAN_OUTPUT in (*record.fields, *as_record(decoded(record.get("attributes"))).fields):
        raise ValueError(
            "it is an OpenTelemetry span, which holds one call of the model and no outcome. Save a record "
            "for each episode, with its `messages` and its `reward`. The messages may keep their `parts`"
        )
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
    messages = [] if is_null(value) and record.get("error") else as_list(value, field)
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
    field = f"{given!r} and {generated!r}"
    failed = not is_null(record.get("error") or None)
    if generated == "response.output":
        instructions = record.get(given.replace("input", "instructions"))
        response = decoded(record.get("response"))
        if len(convert(reply)) == 1:  # The usage of several replies cannot be shared out among them.
            reply = [response]
        if instructions:
            prompt = [{"role": "system", "content": instructions}, *prompt]
        return Found(
            format="Responses",
            field=field,
            messages=prompt + reply,
            prompt=len(prompt),
            tasks=(*TASKS, "_ng_task_index"),
            failed=failed or bool(record.get("response.error")),
            scope=as_id(record.get("agent_ref.name")),
        )
    if given == "input":
        for row in map(Record, reversed(record.get(_EARLIER, []))):
            # A later input repeats the history. Only what follows its last reply is new.
            replies = [place for place, each in enumerate(prompt) if each["role"] == "assistant"]
            answers = prompt[max(replies, default=-1) + 1 :]
            reply = _side(row, generated, "assistant") + answers + reply
            prompt = _side(row, given, "user")
        name = "verl" if isinstance(record.get(generated), str) else "inputs and outputs"
        return Found(name, field, prompt + reply, prompt=len(prompt), failed=failed)
    found = Found("prompts and replies", field, prompt + reply, prompt=len(prompt), failed=failed)
    if record.has("example_id") or record.get("task") == "default":
        # prime-rl numbers each environment's examples from 0.
        scope = as_id(record.get("env_name"))
        return found._replace(format="verifiers", scope=scope)
    if record.has("step") and record.has("advantage"):
        return found._replace(format=TRL, terms=None if record.has("reward") else trl_columns(record))
    return found


def _trace(record: Record) -> Found:
    messages, prompt = verifiers.messages_of(record)
    terms = verifiers.rewards_of(record)
    # These fields let `--reward` name a reward as the task does.
    record.add({name: record.get(f"rewards.{name}.score") for name in terms if not record.has(name)})
    return Found(
        format="verifiers' traces",
        field="'nodes'",
        messages=messages,
        prompt=prompt,
        tasks=("task.key", "task.hash", "task.data.idx"),
        groups=("run.work.step", "group.id"),
        steps=("run.work.step",),
        terms=terms,
        failed=not record.get("ok", default=not record.get("errors")) or None in terms.values(),
        scope=as_id(record.get("env.name") or record.get("env.id")),
    )


def _side(record: Record, field: str, role: str) -> list[Any]:
    value = record.get(field)
    if is_null(value) or value == "[]":
        return []
    if isinstance(value, str) and not value.startswith(('[{"role"', "[{'role'", '[{"content"')):
        inner = decoded(value)
        return inner if are_messages(inner) else unflatten(value, role)
    return as_list(value, field)


def _inspect(record: Record, field: str) -> Found:
    # A message has no count of tokens, but the event of the model's call that made it does.
    calls = [event for event in map(as_record, record.get("events") or []) if event.get("event") == "model"]
    usage = {call.get("output.choices.0.message.id"): call.get("output.usage") for call in calls}
    messages = [
        each | {"usage": usage.get(each["id"])} if isinstance(each, dict) and each.get("id") else each
        for each in as_list(record.get(field), field)
    ]
    scores = record.get("scores") or {}
    # As top-level fields, the graded values are found even where a scorer's name has a dot.
    graded = {f"scores.{name}.value": as_record(score).get("value") for name, score in scores.items()}
    record.add({name: _GRADES.get(str(value), value) for name, value in graded.items()})
    return Found(
        format="Inspect",
        field=repr(field),
        messages=messages,
        tasks=("id",),
        rewards=tuple(graded),
        failed=bool(record.get("error")),
        scope=str(record.get(_INSPECT_TASK)),
    )
