"""Score tables from CSV and Parquet files. pandas is imported late, since Ray's actors have no use for it."""

import csv
import io
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .files import check_size
from .table import ScoreTable

COLUMNS = ("task", "episode", "round", "score", "tokens", "success")
MAX_BYTES = 10**9
MAX_CELLS = 10**8
"""Episodes times the rounds of the longest, since a table is held padded."""
_OUTCOMES = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def read_scores(path: str | PathLike[str], *, missing_scores: bool = False) -> ScoreTable:
    """Read a table with a row for each round of each episode, in any order.

    Its columns are task, episode, round (from 1), score (high means doomed), tokens (that round's) and
    success, and optionally unit and prefilled. Raises ValueError, naming the row, for a table that cannot
    be right. With `missing_scores`, a score may be empty or NaN.
    """
    import pandas as pd

    path = Path(path)
    check_size(path, MAX_BYTES, "score table")
    try:
        if path.suffix.lower() == ".parquet":
            frame = pd.read_parquet(path).astype("string").fillna("")
            return _table(frame.set_axis(range(1, len(frame) + 1)), False, missing_scores)
        return _table(*_read_text(path), missing_scores)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {str(error).strip()}") from None


def _read_text(path: Path) -> tuple[Any, bool]:
    """The cells as text, indexed by a spreadsheet's row numbers, and whether a comma may be a point."""
    import pandas as pd

    whole = path.read_text(encoding="utf-8-sig")
    text = whole.lstrip()
    header = text.partition("\n")[0]
    try:
        delimiter = csv.Sniffer().sniff(header, delimiters=",;\t|").delimiter
    except csv.Error:
        raise ValueError(f"the first row must name the columns {', '.join(COLUMNS)}") from None
    cells = pd.read_csv(
        io.StringIO(text),
        sep=delimiter,
        header=None,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += 1 + whole[: len(whole) - len(text)].count("\n")
    return cells.iloc[1:].set_axis(cells.iloc[0], axis=1), delimiter != ","


def _table(cells: Any, decimal_comma: bool, missing_scores: bool) -> ScoreTable:
    import pandas as pd

    names = [str(name).strip().lower() for name in cells.columns]
    if missing := [name for name in COLUMNS if name not in names]:
        raise ValueError(f"no column named {', '.join(missing)}; the first row has {', '.join(names)}")
    wanted = [name for name in (*COLUMNS, "unit", "prefilled") if name in names]
    counts = [name for name in ("tokens", "prefilled") if name in wanted]
    if twice := [name for name in wanted if names.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")
    text: Any = pd.DataFrame({name: cells.iloc[:, names.index(name)].str.strip() for name in wanted})
    text = text[(text != "").any(axis=1)]
    if text.empty:
        raise ValueError("there are no rows")

    def refuse(bad: Any, column: str, problem: str) -> None:
        if bad.any():
            row = bad.index[bad].min()
            raise ValueError(f"row {row}: {column} {text.at[row, column]!r} {problem}")

    rows = text.assign(unit=text.get("unit", text["task"]))
    rows["success"] = rows["success"].str.lower().replace(_OUTCOMES)
    for name in {"task", "episode", "unit"}.intersection(wanted):
        refuse(rows[name] == "", name, "is empty")
    for name in ("round", *counts):
        refuse(
            rows[name].str.fullmatch(r"[1-9]\d{0,2}[.,]000"),
            name,
            "is ambiguous; write it without separators",
        )
    for name in ("round", "score", *counts, "success"):
        spelled = rows[name].str.replace(",", ".") if decimal_comma else rows[name]
        numbers: Any = pd.to_numeric(spelled, errors="coerce")
        rows[name] = numbers.astype(float)
        excused = missing_scores and name == "score" and spelled.str.lower().isin(["", "nan"])
        refuse(~(np.isfinite(rows[name]) | excused), name, "is not a finite number")
    refuse((rows["round"] % 1 != 0) | (rows["round"] < 1), "round", "is not a whole number from 1")
    for name in counts:
        refuse((rows[name] % 1 != 0) | (rows[name] < 0), name, "is not a whole number from 0")
    refuse(~rows["success"].isin([0, 1]), "success", "is not 0, 1, true or false")

    rows = rows.sort_values(["task", "episode", "round"], kind="stable")
    episodes = rows.groupby(["task", "episode"], sort=False)
    column = episodes.cumcount()
    refuse(rows.duplicated(["task", "episode", "round"]), "round", "appears twice for its episode")
    refuse(rows["round"] != column + 1, "round", "comes after a missing round of its episode")
    for name in {"success", "unit"}.intersection(wanted):
        refuse(rows[name] != episodes[name].transform("first"), name, "contradicts round 1 of its episode")

    first, cell = rows[column == 0], (episodes.ngroup().to_numpy(), column.to_numpy())
    if len(first) * (longest := column.max() + 1) > MAX_CELLS:
        raise ValueError(
            f"row {column.idxmax()}: an episode of {longest:,} rounds among {len(first):,} episodes is too "
            f"long; their product may be at most {MAX_CELLS:,}"
        )
    scores = np.full((len(first), longest), np.nan)
    tokens = np.zeros((len(counts), *scores.shape), dtype=np.int64)
    scores[cell], tokens[:, *cell] = rows["score"], rows[counts].to_numpy().T
    task, unit = (first[name].to_numpy(dtype=object) for name in ("task", "unit"))
    return ScoreTable(task, unit, first["success"].to_numpy() == 1, np.bincount(cell[0]), scores, *tokens)
