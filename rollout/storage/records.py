"""Episodes to and from Parquet, with a row for each."""

import json
import logging
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..gating.outcome import Outcome
from ..types import Episode, EpisodeSpec, StopReason, Turn, TurnStatus
from .migrations import upgrade_row

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_VERSION_KEY = b"doomcut_format_version"
_UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError)
"""What Arrow raises for a value that its column cannot hold."""
_COLUMN_OF = {"flag_turn": "flag_round"}
"""The fields that are stored under another name. Every other column is named as its attribute is."""
_FIELD_OF = {column: name for name, column in _COLUMN_OF.items()}

_TURN = pa.struct(
    {
        "start": pa.int32(),
        "logprobs": pa.list_(pa.float32()),
        "prefilled_tokens": pa.int32(),
        "action": pa.string(),
        "observation": pa.string(),
        "status": pa.string(),
        "reward": pa.float64(),
        "retry": pa.bool_(),
        "seconds": pa.float64(),
    }
)
SCHEMA = pa.schema(
    {
        "episode_id": pa.string(),
        "task": pa.string(),
        "unit": pa.string(),
        "visit": pa.int64(),
        "sample": pa.int32(),
        "seed": pa.int64(),
        "phase": pa.string(),
        "rule": pa.int64(),
        "stop_reason": pa.string(),
        "reward": pa.float64(),
        "success": pa.bool_(),
        "turns": pa.int32(),
        "calls": pa.int32(),
        "generated_tokens": pa.int64(),
        "prefilled_tokens": pa.int64(),
        "flag_round": pa.int32(),
        "audited": pa.bool_(),
        "audit_probability": pa.float64(),
        "predicted_reward": pa.float64(),
        "scores": pa.list_(pa.float64()),
        "first_observation": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "steps": pa.list_(_TURN),
        "layers": pa.list_(pa.int32()),
        "activations": pa.list_(pa.float32()),
        "gate_seconds": pa.list_(pa.float64()),
        "policy_version": pa.int32(),
        "worker": pa.int32(),
        "observer_tokens": pa.int64(),
        "observer_seconds": pa.float64(),
        "close_failed": pa.bool_(),
        "error": pa.string(),
        "attempts": pa.int32(),
        "seconds": pa.float64(),
        "token_seconds": pa.list_(pa.float64()),
        "forecasts": pa.list_(pa.float64()),
        "variances": pa.list_(pa.float64()),
        "chances": pa.list_(pa.float64()),
        "skip_below": pa.float64(),
        "skip_draw": pa.float64(),
        "within_groups": pa.float64(),
        "group_weight": pa.float64(),
        "counts_partial_credit": pa.bool_(),
        "peak": pa.float64(),
        "messages": pa.string(),
    },
    metadata={_VERSION_KEY: str(FORMAT_VERSION)},
)


def to_parquet(episodes: list[Episode]) -> bytes:
    try:
        return parquet_bytes(_table(episodes))
    except _UNFIT:
        return parquet_bytes(pa.concat_tables(map(_table_of_one, episodes)))


def _table(episodes: list[Episode]) -> pa.Table:
    return pa.Table.from_pylist([_row(episode) for episode in episodes], SCHEMA)


def _table_of_one(episode: Episode) -> pa.Table:
    """Store what can be stored of an episode, since no record may keep the others from being written."""
    try:
        return pa.Table.from_pylist([_with_storable_text(_row(episode))], SCHEMA)
    except _UNFIT as error:
        log.warning(
            "Episode %s cannot be stored, and is recorded as an error: %s", episode.spec.episode_id, error
        )
        cause = f"its record could not be stored: {error}"
        stub = Episode.without_outcome(episode.spec, StopReason.ERROR, cause)
        return pa.Table.from_pylist([_with_storable_text(_row(stub))], SCHEMA)


def _with_storable_text(row: dict[str, Any]) -> dict[str, Any]:
    """Replace lone surrogates, which UTF-8 cannot hold, in a row and in its steps."""
    storable = dict(row)
    for name, value in row.items():
        if isinstance(value, str):
            storable[name] = value.encode(errors="replace").decode()
        elif name == "steps":
            storable[name] = [_with_storable_text(step) for step in value]
    return storable


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def _row(episode: Episode) -> dict[str, Any]:
    row = {}
    for column in SCHEMA.names:
        name = _FIELD_OF.get(column) or str(column)
        # The first that has it wins: the column `turns` is the episode's, and `rule` is the spec's.
        holder = next(each for each in (episode, episode.spec, episode.outcome) if hasattr(each, name))
        row[column] = getattr(holder, name)
    row["steps"] = [vars(turn) for turn in episode.steps]
    if episode.activations is not None:
        row["activations"] = episode.activations.ravel()
    row["messages"] = json.dumps(episode.messages) if episode.messages else None
    return row


def from_parquet(source: Path | bytes) -> Iterator[Episode]:
    name = source if isinstance(source, Path) else "an episode's record"
    try:
        table = pq.read_table(source if isinstance(source, Path) else pa.BufferReader(source))
        version = int((table.schema.metadata or {})[_VERSION_KEY])
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ValueError(f"{name} is damaged, or is not doomcut's: {error}") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {version}, and this doomcut reads up to {FORMAT_VERSION}"
        )
    # The activations go straight to NumPy. As Python floats they would take most of the time.
    for row, flat in zip(table.drop_columns("activations").to_pylist(), table["activations"], strict=True):
        activations = None
        if flat.is_valid:
            activations = np.array(flat.values).reshape(row["calls"], len(row["layers"]), -1)
        yield _episode(upgrade_row(row), activations)


def _episode(row: dict[str, Any], activations: np.ndarray | None) -> Episode:
    stop_reason = StopReason(row["stop_reason"])
    outcome = _build(
        Outcome,
        row,
        turns=row["calls"],
        tokens=row["generated_tokens"],
        aborted=stop_reason == StopReason.ABORTED,
        rule=row["rule"] or 0,
    )
    return _build(
        Episode,
        row,
        spec=_build(EpisodeSpec, row),
        stop_reason=stop_reason,
        outcome=outcome,
        steps=[Turn(**step | {"status": TurnStatus(step["status"])}) for step in row["steps"]],
        layers=tuple(row["layers"]),
        activations=activations,
        messages=json.loads(row["messages"]) if row["messages"] else None,
    )


def _build(kind: Any, row: dict[str, Any], **given: Any) -> Any:
    """Make a dataclass from the `given` fields, and from the row's columns for the others."""
    columns = {field.name: _COLUMN_OF.get(field.name, field.name) for field in fields(kind)}
    stored = {name: row[column] for name, column in columns.items() if column in row}
    return kind(**stored | given)
