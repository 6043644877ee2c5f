"""Finds the log files in a folder, and reads the JSON values or the table rows in each."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...calibration.csv_header import HEADER_WITHIN, find_header
from .fields import REWARDS, TASKS
from .formats import MESSAGES

TABLES = (".csv", ".tsv", ".parquet")
KINDS = (".jsonl", ".ndjson", ".json", ".traj", ".eval", *TABLES)
PROXY_MARK = "proxy.json"
"""The file that marks a folder of `doomcut serve`."""
PROXY_LOGS = ("transcripts.jsonl", "transcripts-abort.jsonl")
"""That folder's logs of shadow mode and of abort mode."""
_USUAL_COLUMNS = (*TASKS, *REWARDS, *MESSAGES, "id", "prompt", "completion", "response", "input", "output")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def plain_name(path: Path) -> Path:
    return Path(_COMPRESSED.sub("", path.name))


def kind(path: Path) -> str:
    return plain_name(path).suffix.lower()


def log_files(folder: Path) -> list[Path]:
    def hidden(path: Path) -> bool:
        return any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts)

    found = [p for p in folder.rglob("*") if kind(p) in KINDS and not hidden(p) and not p.is_dir()]
    # A proxy keeps its gate and its metrics beside its logs, and may be writing to them.
    served = {p.parent for p in found if p.name == PROXY_MARK and _is_proxy_log(p.with_name(PROXY_LOGS[0]))}
    return sorted(p for p in found if plain_name(p).name in PROXY_LOGS or served.isdisjoint(p.parents))


def _is_proxy_log(path: Path) -> bool:
    return path.name in PROXY_LOGS and path.is_file() and path.with_name(PROXY_MARK).is_file()


def is_whole(line: str | bytes) -> bool:
    """False for the part of a line of JSON that its writer has got to, or was killed in."""
    try:
        return line[-1:] in ("\n", "\r", b"\n") or json.loads(line) is not None
    except ValueError:
        return False


@contextmanager
def naming(*place: str) -> Iterator[None]:
    """Put the place before an error's cause. Nested, it gives "a.jsonl, line 3: cause"."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        joint = ", " if re.match(r"(line|row|record) \d+: ", str(error)) else ": "
        raise ValueError(f"{', '.join(filter(None, place))}{joint}{error}") from None


def values(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row of a table as a dict, or each top-level value of a JSON file."""
    if kind(path) == ".eval":
        yield "", _inspect_log(path)
    elif kind(path) in TABLES:
        table = rows(path)
        _, header = next(table, ("", []))
        for name in header:
            if name and header.count(name) > 1:
                raise ValueError(f"two columns are named {name!r}")
        for place, cells in table:
            if any(cells[len(header) :]):
                names = f"the first row, which must name the columns, has {len(header)}"
                raise ValueError(f"{place}: it has {len(cells)} cells, but {names}")
            yield place, dict(zip(header, cells, strict=False))
    elif _is_proxy_log(path):
        yield from _json_values(line for line in _lines(path) if not line.startswith("{") or is_whole(line))
    else:
        yield from _json_values(_lines(path))


def rows(path: Path) -> Iterator[tuple[str, list[Any]]]:
    """The header, and then the rows that are not empty."""
    if kind(path) == ".parquet":
        import pyarrow.parquet as pq

        with _opened(path, mode="rb") as file:
            table = pq.ParquetFile(file)
            yield "", table.schema_arrow.names
            records = chain.from_iterable(batch.to_pylist() for batch in table.iter_batches(256))
            yield from ((f"row {number}", list(row.values())) for number, row in enumerate(records, 1))
        return
    lines = _lines(path)
    first_lines = list(islice(lines, HEADER_WITHIN))
    above, delimiter = find_header(first_lines, _USUAL_COLUMNS, at_least=2)
    csv.field_size_limit(2**31 - 1)  # a whole episode is one cell
    table = chain(first_lines[above:], lines)
    reader = csv.reader(table, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"line {start}", cells
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {start}: it is not valid CSV ({error})") from None


@contextmanager
def _opened(path: Path, **options: Any) -> Iterator[Any]:
    from fsspec.implementations.local import LocalFileSystem

    try:
        # Unlike fsspec.open, this takes brackets and stars in a name literally.
        with LocalFileSystem().open(str(path), compression="infer", **options) as file:
            yield file
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # each decompressor has an error of its own
        raise ValueError(f"the file is damaged or cannot be read ({error})") from None


def _lines(path: Path) -> Iterator[str]:
    with _opened(path, mode="rt", encoding="utf-8-sig", newline="") as file:
        read = 0
        try:
            for line in file:
                read += 1
                yield line
        except UnicodeDecodeError as error:
            number = read + error.object.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {number}: it is not UTF-8 text; save the file in UTF-8") from None


def _json_values(lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except json.JSONDecodeError:  # a value may span lines, so only the whole of the rest can tell
            yield from _spanning_values("".join(chain([line], lines)), number)


def _spanning_values(text: str, first_line: int) -> Iterator[tuple[str, Any]]:
    """Yield JSON values that follow each other in `text`, each with the line on which it starts."""
    decoder = json.JSONDecoder()
    line = first_line
    start = end = 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}, column {error.colno}"
            cause = f"{error.msg.removesuffix(' at')} at {place}"
            raise ValueError(f"line {line}: what starts here is not valid JSON ({cause})") from None
        yield f"line {line}", value


def _inspect_log(path: Path) -> dict[str, Any]:
    try:
        from inspect_ai.log import read_eval_log  # pyright: ignore[reportMissingImports]
    except ImportError:
        raise ValueError(
            "an .eval log needs Inspect's reader: install doomcut with its extra `inspect`"
        ) from None
    try:
        return read_eval_log(path, format="eval").model_dump(mode="json", exclude_none=True)
    except Exception as error:  # it passes on whatever its zip, JSON and validation libraries raise
        raise ValueError(f"Inspect cannot read it ({error})") from None
