"""A gate on disk: `gate.json`, and for an online gate the episodes that it fits on, in `window.parquet`."""

import json
from array import array
from collections import deque
from pathlib import Path

import numpy as np

from ...calibration import Cascade
from ...calibration.files import read_versioned, write_atomically, write_json
from ...probes.history import Past
from ...probes.text import Text
from .controller import Controller, FrozenController, OnlineController
from .dataset import Example, example_of
from .outcome import Outcome
from .settings import Settings
from .transcript import Checkpoint

STATE, WINDOW, CASCADE = "gate.json", "window.parquet", "cascade.json"


def frozen(cascade: Cascade) -> FrozenController:
    success_at = cascade.conditions.get("env.success_reward")
    known = {} if success_at is None else {"success_at": success_at}
    return FrozenController(cascade=cascade, settings=Settings(recall=cascade.recall, **known))


def save(controller: Controller, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(controller, OnlineController):
        write_atomically(folder / WINDOW, _window_bytes(controller.window))
    write_json(folder / STATE, controller.state_dict())
    if isinstance(controller, FrozenController):
        (folder / WINDOW).unlink(missing_ok=True)  # of an online gate that was saved here before


def load(path: Path) -> Controller:
    """From a saved gate's folder, a cascade file, or a run's folder that holds one."""
    if not (path / STATE).is_file():
        if not (file := path / CASCADE if path.is_dir() else path).is_file():
            raise ValueError(f"{path} is neither a cascade, nor a folder with {STATE} or {CASCADE}")
        return frozen(Cascade.load(file))
    if not (path / WINDOW).exists():
        return read_versioned(path / STATE, FrozenController, f"gate state, or lacks its {WINDOW}")
    controller = read_versioned(path / STATE, OnlineController, "gate state")
    if controller.format_version > 1:
        controller.window, controller.format_version = _read_window(path / WINDOW), 3
        return controller
    from ..storage.records import from_parquet

    budget, accounts = controller.budget, controller.accounts
    controller.window = deque(map(example_of, from_parquet(path / WINDOW)))
    controller.settings = Settings(**budget.model_dump(include=set(Settings.model_fields)))
    accounts.succeeded, accounts.aborted = budget.successes, budget.aborted
    accounts.lost_successes, controller.format_version = budget.lost_estimate, 3
    return controller


def _window_bytes(window: deque[Example]) -> bytes:
    import pyarrow as pa

    from ..storage.records import parquet_bytes

    def text(example: Example) -> str:
        checkpoints = [(*each[:-2], list(each.activations)) for each in example.checkpoints]
        texts = [each.text for each in example.checkpoints if each.text]
        turns = [(*each[:3], each.words.tolist(), each.length) for each in texts]
        words = turns, texts[-1].known.tolist() if texts else [], example.group, example.past
        return json.dumps([vars(example.outcome), *example[1:4], checkpoints, *words])

    states = [
        [state for each in example.checkpoints for state in each.activations.values()] for example in window
    ]
    schema = pa.schema({"example": pa.string(), "activations": pa.large_list(pa.large_list(pa.float32()))})
    return parquet_bytes(pa.table([list(map(text, window)), states], schema=schema))


def _read_window(path: Path) -> deque[Example]:
    import pyarrow.parquet as pq

    window: deque[Example] = deque()
    try:
        table = pq.read_table(path)
        for text, stored in zip(table["example"].to_pylist(), table["activations"], strict=True):
            (outcome, unit, tokens, prefilled, rows, *more), states = json.loads(text), iter(stored)
            turns, known, group, past = more or ([], [], None, None)  # format version 2 has none of these
            known = array("H", known)
            texts = (
                Text(tuple(each[0]), each[1], each[2], array("H", each[3]), known, each[4]) for each in turns
            )
            kept = ({layer: np.array(next(states).values) for layer in row[-1]} for row in rows)
            checkpoints = [Checkpoint._make([*row[:-1], next(kept), next(texts, None)]) for row in rows]
            read = unit, tokens, prefilled, checkpoints, []
            window.append(Example(Outcome(**outcome), *read, group=group, past=past and Past(*past)))
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not doomcut's: {error}") from None
    return window
