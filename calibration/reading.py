"""Reads a user's table of scores, from CSV or Parquet, and names the row of anything that is wrong."""

# pandas is imported late, since Ray's actors have no use for it.

import io
import re
from itertools import islice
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
HEADER_WITHIN = 50
"""Lines, of which those above the header may hold a title, comments or Excel's `sep=;`."""
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_OUTCOMES = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def read_scores(path: str | PathLike[str], *, missing_scores: bool = False) -> ScoreTable:
    """Read a CSV or Parquet table that has a row for each turn of each episode, in any order.

    - `task`, `episode`: together they name the episode.
    - `round`: the turn's number, from 1, with no gaps.
    - `score`: high means doomed. It may be empty, `NaN` or `NA` in an episode's last turn, or with
      `missing_scores` in any turn.
    - `tokens`: how many that turn generated.
    - `success`: the episode's outcome, as 0, 1, true or false.
    - `unit` (optional): a name shared by tasks that are correlated. By default it is the task.
    - `prefilled` (optional): the prompt tokens computed for that turn, for `cost="total"`.

    A CSV is UTF-8, with commas, semicolons, tabs or bars between cells. Its header may be anywhere in the
    first 50 lines. In Parquet, the columns may be in a pandas index. A bad table raises `ValueError`, which
    names the row.
    """
    import pandas as pd

    path = Path(path)
    check_size(path, MAX_BYTES, "score table")
    try:
        if path.suffix.lower() == ".parquet":
            frame = pd.read_parquet(path)
            indexed = [name for name in frame.index.names if name is not None and name not in frame.columns]
            frame = frame.reset_index(indexed).astype("string").fillna("")
            return _table(frame.set_axis(range(1, len(frame) + 1)), False, missing_scores)
        return _table(*_read_text(path), missing_scores)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {str(error).strip()}") from None


def _read_text(path: Path) -> tuple[Any, bool]:
    """The cells as text, indexed by a spreadsheet's row numbers, and whether a comma may be a point."""
    import pandas as pd

    text = io.StringIO(path.read_text(encoding="utf-8-sig"))
    above, delimiter = _header(list(islice(text, HEADER_WITHIN)))
    text.seek(0)
    for _ in range(above):  # pandas would let a quotation mark in a title swallow the rows below
        text.readline()
    try:
        cells = pd.read_csv(
            io.StringIO(text.read()),
            sep=delimiter,
            header=None,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error)):
            raise ValueError(
                f"row {above + int(found[2])}: it has {found[3]} cells, and the header {found[1]}; put a "
                f"cell that holds {delimiter!r} in quotes"
            ) from None
        if found := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise ValueError(f"row {above + int(found[1]) + 1}: a quotation mark is never closed") from None
        raise
    cells.index += 1 + above
    return cells.iloc[1:].set_axis(cells.iloc[0], axis=1), delimiter != ","


def _header(lines: list[str]) -> tuple[int, str]:
    """The index and the delimiter of the first line that names the most columns."""

    def named(place: tuple[int, str]) -> int:
        cells = lines[place[0]].lower().split(place[1])
        return len({cell.strip().strip('"').strip() for cell in cells}.intersection(COLUMNS))

    best = max(((index, mark) for index in range(len(lines)) for mark in ",;\t|"), key=named, default=None)
    if best is None or not named(best):
        raise ValueError(f"the first row must name the columns {', '.join(COLUMNS)}")
    return best


def _table(cells: Any, decimal_comma: bool, missing_scores: bool) -> ScoreTable:
    import pandas as pd

    names = [str(name).strip().lower() for name in cells.columns]
    if missing := [name for name in COLUMNS if name not in names]:
        raise ValueError(f"no column named {', '.join(missing)}; the header has {', '.join(names)}")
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
        excused = name == "score" and spelled.str.lower().isin(_MISSING)
        refuse(~(np.isfinite(rows[name]) | excused), name, "is not a finite number")
    refuse((rows["round"] % 1 != 0) | (rows["round"] < 1), "round", "is not a whole number from 1")
    for name in counts:
        refuse((rows[name] % 1 != 0) | (rows[name] < 0), name, "is not a whole number from 0")
    refuse(~rows["success"].isin([0, 1]), "success", "is not 0, 1, true or false")

    rows = rows.sort_values(["task", "episode", "round"], kind="stable")
    episodes = rows.groupby(["task", "episode"], sort=False)
    column = episodes.cumcount()
    refuse(rows.duplicated(["task", "episode", "round"]), "round", "appears twice for its episode")
    refuse(rows["round"] != column + 1, "round", "comes after a missing turn of its episode")
    if not missing_scores:
        went_on = episodes.cumcount(ascending=False) > 0
        refuse(
            rows["score"].isna() & went_on, "score", "is not a finite number; only a last turn may lack one"
        )
    for name in {"success", "unit"}.intersection(wanted):
        refuse(
            rows[name] != episodes[name].transform("first"), name, "contradicts the first turn of its episode"
        )

    first, cell = rows[column == 0], (episodes.ngroup().to_numpy(), column.to_numpy())
    if len(first) * (longest := column.max() + 1) > MAX_CELLS:
        raise ValueError(
            f"row {column.idxmax()}: an episode of {longest:,} turns among {len(first):,} episodes is too "
            f"long; their product may be at most {MAX_CELLS:,}"
        )
    scores = np.full((len(first), longest), np.nan)
    tokens = np.zeros((len(counts), *scores.shape), dtype=np.int64)
    scores[cell], tokens[:, *cell] = rows["score"], rows[counts].to_numpy().T
    task, unit = (first[name].to_numpy(dtype=object) for name in ("task", "unit"))
    return ScoreTable(task, unit, first["success"].to_numpy() == 1, np.bincount(cell[0]), scores, *tokens)
