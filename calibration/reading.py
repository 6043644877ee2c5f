"""Reads a user's table of scores, from CSV or Parquet, and names the row of anything that is wrong."""

# pandas is imported late, since Ray's actors have no use for it.

import io
import re
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .csv_header import HEADER_WITHIN, find_header
from .files import check_size
from .table import ScoreTable

COLUMNS = ("task", "episode", "round", "score", "tokens", "success")
MAX_BYTES = 10**9
MAX_ROWS = 3 * 10**7
MAX_CELLS = 10**8
"""The most episodes times the turns of the longest, since a table is held padded."""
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
    path = Path(path)
    check_size(path, MAX_BYTES, "score table")
    try:
        if path.suffix.lower() == ".parquet":
            cells = _read_parquet(path)
            decimal_comma = False
        else:
            cells, delimiter = _read_csv(path)
            decimal_comma = delimiter != ","
        text = _known_columns(cells)
        rows = _parsed(text, decimal_comma)
        rows = rows.sort_values(["task", "episode", "round"], kind="stable")
        _check_episodes(rows, text, missing_scores)
        return _padded(rows)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {str(error).strip()}") from None


def _read_parquet(path: Path) -> Any:
    """Return the cells as text, indexed by row numbers from 1."""
    import pandas as pd
    import pyarrow.parquet as pq

    # Parquet stores a repeated value once, so a small file may hold a vast table.
    metadata = pq.read_metadata(path)
    if metadata.num_rows > MAX_ROWS:
        raise ValueError(f"it has {metadata.num_rows:,} rows, and the limit is {MAX_ROWS:,}")
    if sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)) > MAX_BYTES:
        raise ValueError(f"it expands beyond the limit of {MAX_BYTES:,} bytes")
    frame = pd.read_parquet(path)
    indexed = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(indexed).astype("string").fillna("")
    return frame.set_axis(range(1, len(frame) + 1))


def _read_csv(path: Path) -> tuple[Any, str]:
    """Return the cells as text, indexed by a spreadsheet's row numbers, and the delimiter."""
    import pandas as pd

    text = io.StringIO(path.read_text(encoding="utf-8-sig"))
    above, delimiter = find_header(islice(text, HEADER_WITHIN), COLUMNS, at_least=3)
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
    except pd.errors.EmptyDataError:
        raise ValueError(f"the first row must name the columns {', '.join(COLUMNS)}") from None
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
    return cells.iloc[1:].set_axis(cells.iloc[0], axis=1), delimiter


def _known_columns(cells: Any) -> Any:
    """Return the columns that are read, under their plain names, without the empty rows."""
    import pandas as pd

    names = [str(name).strip().lower() for name in cells.columns]
    missing = [name for name in COLUMNS if name not in names]
    if missing:
        raise ValueError(f"no column named {', '.join(missing)}; the header has {', '.join(names)}")
    wanted = [name for name in (*COLUMNS, "unit", "prefilled") if name in names]
    for name in wanted:
        if names.count(name) > 1:
            raise ValueError(f"two columns are named {name}")
    text: Any = pd.DataFrame({name: cells.iloc[:, names.index(name)].str.strip() for name in wanted})
    text = text[(text != "").any(axis=1)]
    if text.empty:
        raise ValueError("there are no rows")
    if "unit" not in text:
        return text.assign(unit=text["task"])
    return text


def _parsed(text: Any, decimal_comma: bool) -> Any:
    """Return the rows with numbers in place of their text, once each cell has been checked."""
    import pandas as pd

    refuse = partial(_refuse, text)
    counts = [name for name in ("tokens", "prefilled") if name in text]
    rows = text.assign(success=text["success"].str.lower().replace(_OUTCOMES))
    for name in ("task", "episode", "unit"):
        refuse(rows[name] == "", name, "is empty")
    for name in ("round", *counts):
        one_or_a_thousand = rows[name].str.fullmatch(r"[1-9]\d{0,2}[.,]000")
        refuse(one_or_a_thousand, name, "is ambiguous; write it without separators")
    for name in ("round", "score", *counts, "success"):
        spelled = rows[name].str.replace(",", ".") if decimal_comma else rows[name]
        numbers: Any = pd.to_numeric(spelled, errors="coerce")
        rows[name] = numbers.astype(float)
        unreadable = ~np.isfinite(rows[name])
        if name == "score":
            unreadable &= ~spelled.str.lower().isin(_MISSING)
        refuse(unreadable, name, "is not a finite number")
    refuse((rows["round"] % 1 != 0) | (rows["round"] < 1), "round", "is not a whole number from 1")
    for name in counts:
        refuse((rows[name] % 1 != 0) | (rows[name] < 0), name, "is not a whole number from 0")
    refuse(~rows["success"].isin([0, 1]), "success", "is not 0, 1, true or false")
    return rows


def _check_episodes(rows: Any, text: Any, missing_scores: bool) -> None:
    """Check that the sorted rows of each episode agree with each other."""
    refuse = partial(_refuse, text)
    episodes = rows.groupby(["task", "episode"], sort=False)
    refuse(rows.duplicated(["task", "episode", "round"]), "round", "appears twice for its episode")
    refuse(rows["round"] != episodes.cumcount() + 1, "round", "comes after a missing turn of its episode")
    if not missing_scores:
        unscored = rows["score"].isna() & (episodes.cumcount(ascending=False) > 0)
        refuse(unscored, "score", "is not a finite number; only a last turn may lack one")
    for name in ("success", "unit"):
        differs = rows[name] != episodes[name].transform("first")
        refuse(differs, name, "contradicts the first turn of its episode")


def _refuse(text: Any, bad: Any, column: str, problem: str) -> None:
    """Raise an error that quotes the first cell of the `column` that is `bad`, if there is one."""
    if bad.any():
        row = bad.index[bad].min()
        raise ValueError(f"row {row}: {column} {text.at[row, column]!r} {problem}")


def _padded(rows: Any) -> ScoreTable:
    """Lay the sorted rows out as `[episodes, turns]`."""
    is_first = rows["round"] == 1
    first = rows[is_first]
    longest = int(rows["round"].max())
    if len(first) * longest > MAX_CELLS:
        raise ValueError(
            f"row {rows['round'].idxmax()}: an episode of {longest:,} turns among {len(first):,} episodes is "
            f"too long; their product may be at most {MAX_CELLS:,}"
        )
    episode = is_first.to_numpy(dtype=int).cumsum() - 1
    turn = rows["round"].to_numpy(dtype=int) - 1

    def grid(column: str, padding: float) -> np.ndarray:
        values = np.full((len(first), longest), padding)
        values[episode, turn] = rows[column]
        return values

    return ScoreTable(
        task=first["task"].to_numpy(dtype=object),
        unit=first["unit"].to_numpy(dtype=object),
        success=first["success"].to_numpy() == 1,
        rounds=np.bincount(episode),
        scores=grid("score", np.nan),
        tokens=grid("tokens", 0),
        prefilled=grid("prefilled", 0) if "prefilled" in rows else None,
    )
