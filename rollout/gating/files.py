"""Saves and loads a gate: `gate.json`, and for an online gate its latest episodes, in `window.parquet`."""

import json
from array import array
from collections import deque
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from ...calibration import Cascade
from ...calibration.files import read_versioned, write_atomically, write_json
from ...probes.features import Text
from ...probes.history import Past
from . import migrations
from .examples import Example
from .outcome import Outcome
from .settings import Settings
from .state import GateState
from .types import Checkpoint
from .window import Window

STATE = "gate.json"
WINDOW = "window.parquet"
CASCADE = "cascade.json"

MOST_ANCESTORS = 1000

PROMISED = {"aim", "recall", "delta", "guarantee", "success_at"}
"""The recall promise rests on these settings, so a saved value of one cannot be changed."""


def save(state: GateState, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if state.cascade is None:
        write_atomically(folder / WINDOW, _window_bytes(state.window))
    state.payoff.flush()
    write_json(folder / STATE, state.model_dump(mode="json"))
    if state.cascade is not None:
        (folder / WINDOW).unlink(missing_ok=True)  # an online gate may have been saved here before


def check_replaceable(state: GateState, folder: Path) -> None:
    """Refuse a folder in which saving this state would destroy another gate."""
    if not (folder / STATE).exists():
        return
    try:
        saved = _read_state(folder)
    except ValueError:
        saved = None
    if saved and saved.identity in (state.identity, *state.ancestors):
        return
    # A program that is run again may make the very same gate, and then nothing is lost.
    names = {"identity", "ancestors"}
    if saved and saved.model_dump_json(exclude=names) == state.model_dump_json(exclude=names):
        return
    raise FileExistsError(
        f"{folder} holds another gate. Continue that one with Gate.load, save to another folder, or replace "
        "it with overwrite=True"
    )


def load(
    source: str | PathLike[str] | Cascade | GateState, settings: Mapping[str, object] | None = None
) -> GateState:
    """Return the state of a saved gate, a cascade, or a run's cascade, with some settings replaced."""
    if isinstance(source, GateState):
        state = source.model_copy(deep=True)
    elif isinstance(source, Cascade):
        state = _frozen(source)
    else:
        state = _read(Path(source))
    settings = settings or {}
    saved = state.settings.model_dump()
    # Older gates stored no aim. A frozen gate refuses another one in words of its own.
    stored = state.settings.model_fields_set | (set() if state.cascade else {"aim"})
    for name in sorted(stored & PROMISED):
        if settings.get(name, saved[name]) != saved[name]:
            origin = source if isinstance(source, str | PathLike) else "this gate"
            raise ValueError(
                f"cannot resume from {origin}: the {name} is {settings[name]!r}, but was {saved[name]!r}"
            )
    state.settings = Settings.model_validate({**saved, **settings})
    state.given = sorted({*state.given, *settings})
    state.ancestors = [*state.ancestors[1 - MOST_ANCESTORS :], state.identity]
    state.identity = uuid4().hex
    return state


def _frozen(cascade: Cascade) -> GateState:
    settings: dict[str, Any] = {"recall": cascade.recall}
    if cascade.conditions.get("env.success_reward") is not None:
        settings["success_at"] = cascade.conditions["env.success_reward"]
    chosen = Settings(**settings)
    # Every cascade records a success_at, so only one that is not the default shows a choice.
    given = sorted(chosen.model_dump(exclude_defaults=True))
    return GateState(cascade=cascade, settings=chosen, given=given)


def _read(path: Path) -> GateState:
    if not (path / STATE).is_file():
        file = path / CASCADE if path.is_dir() else path
        if not file.is_file():
            raise ValueError(f"{path} is neither a cascade, nor a folder with {STATE} or {CASCADE}")
        return _frozen(Cascade.load(file))
    state = _read_state(path)
    if state.cascade is None:
        if not (path / WINDOW).is_file():
            raise ValueError(f"{path} holds an online gate, but lacks its {WINDOW}")
        state.window = _read_window(path / WINDOW)
    return state


def _read_state(folder: Path) -> GateState:
    return read_versioned(folder / STATE, GateState, "gate state", migrate=migrations.gate)


def _window_bytes(window: Iterable[Example]) -> bytes:
    """Give each example a row: its fields as JSON, and beside that its hidden states as floats."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = []
    for example in window:
        states = [state for each in example.checkpoints for state in each.activations.values()]
        rows.append({"example": json.dumps(_example_fields(example)), "activations": states})
    schema = pa.schema({"example": pa.string(), "activations": pa.large_list(pa.large_list(pa.float32()))})
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, schema), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def _example_fields(example: Example) -> dict[str, Any]:
    checkpoints = []
    episode_words = []
    for checkpoint in example.checkpoints:
        fields = checkpoint._asdict()
        fields["activations"] = list(checkpoint.activations)
        if checkpoint.text:
            fields["text"] = checkpoint.text._asdict()
            fields["text"]["words"] = checkpoint.text.words.tolist()
            episode_words = fields["text"].pop("episode_words")  # all turns share it, so it is stored once
        checkpoints.append(fields)
    return {
        "outcome": vars(example.outcome),
        "unit": example.unit,
        "tokens": example.tokens,
        "prefilled": example.prefilled,
        "checkpoints": checkpoints,
        "episode_words": list(episode_words),
        "group": example.group,
        "past": example.past._asdict() if example.past else None,
    }


def _read_window(path: Path) -> Window:
    import pyarrow.parquet as pq

    try:
        table = pq.read_table(path)
        if "example" not in table.column_names:
            return Window(map(migrations.example_of_record, table.to_pylist()))
        return Window(map(_example_from, table["example"].to_pylist(), table["activations"]))
    except (OSError, KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not doomcut's: {error}") from None


def _example_from(row: str, states: Iterable[Any]) -> Example:
    fields = migrations.example(json.loads(row))
    episode_words = array("H", fields["episode_words"])
    waiting_states = deque(np.array(state.values) for state in states)
    checkpoints = []
    for stored in fields["checkpoints"]:
        stored["activations"] = {layer: waiting_states.popleft() for layer in stored["activations"]}
        text = stored["text"]
        if text:
            text["features"] = tuple(text["features"])
            text["words"] = array("H", text["words"])
            stored["text"] = Text(episode_words=episode_words, **text)
        checkpoints.append(Checkpoint(**stored))
    return Example(
        outcome=Outcome(**fields["outcome"]),
        unit=fields["unit"],
        tokens=fields["tokens"],
        prefilled=fields["prefilled"],
        checkpoints=checkpoints,
        group=fields["group"],
        past=Past(**fields["past"]) if fields["past"] else None,
    )
