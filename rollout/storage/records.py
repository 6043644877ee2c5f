"""## Parquet columns

`pandas.read_parquet("DIR/episodes")` gives a row for each episode. The columns are the fields and properties
of [`Episode`](#episode), with these differences:

- `spec` becomes the columns `episode_id`, `task`, `visit`, `sample`, `seed`, `phase` and `rule`.
- `steps` is a list of structs with the fields of [`Turn`](#turn), without its properties.
- `activations` is flattened, and `messages` is JSON text.
- `replies`, `audit_weight` and `spinning` are not stored.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..types import Episode, EpisodeSpec, StopReason, Turn, TurnStatus

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError)
_VERSION_KEY = b"doomcut_format_version"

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
    """No record may keep the others from being written."""
    try:
        return pa.Table.from_pylist([_with_storable_text(_row(episode))], SCHEMA)
    except _UNFIT as error:
        log.warning(
            "Episode %s cannot be stored, and is recorded as an error: %s", episode.spec.episode_id, error
        )
        stub = Episode(episode.spec, StopReason.ERROR, error=f"its record could not be stored: {error}")
        return pa.Table.from_pylist([_with_storable_text(_row(stub))], SCHEMA)


def _with_storable_text(row: dict[str, Any]) -> dict[str, Any]:
    texts = {k: v.encode(errors="replace").decode() for k, v in row.items() if isinstance(v, str)}
    return row | texts | ({"steps": list(map(_with_storable_text, row["steps"]))} if "steps" in row else {})


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def _row(episode: Episode) -> dict[str, Any]:
    row = {name: getattr(episode if hasattr(episode, name) else episode.spec, name) for name in SCHEMA.names}
    flat = None if episode.activations is None else episode.activations.ravel()
    messages = episode.messages and json.dumps(episode.messages)
    return row | {"steps": [vars(turn) for turn in episode.steps], "activations": flat, "messages": messages}


def from_parquet(source: Path | bytes) -> Iterator[Episode]:
    path = source if isinstance(source, Path) else "an episode's record"
    try:
        table = pq.read_table(source if isinstance(source, Path) else pa.BufferReader(source))
        version = int((table.schema.metadata or {})[_VERSION_KEY])
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is not doomcut's: {error}") from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this doomcut reads up to {FORMAT_VERSION}"
        )
    for row, flat in zip(table.drop_columns("activations").to_pylist(), table["activations"], strict=True):
        shape = row["calls"], len(row["layers"]), -1
        row |= {
            "spec": _build(EpisodeSpec, row),
            "stop_reason": StopReason(row["stop_reason"]),
            "steps": [Turn(**step | {"status": TurnStatus(step["status"])}) for step in row["steps"]],
            **{name: tuple(row.get(name, ())) for name in ("layers", "forecasts", "variances", "chances")},
            "messages": json.loads(row.get("messages") or "null"),
            "activations": np.array(flat.values).reshape(shape) if flat.is_valid else None,
        }
        yield _build(Episode, row)


def _build(kind: Any, row: dict[str, Any]) -> Any:
    return kind(**{field.name: row[field.name] for field in fields(kind) if field.name in row})
