"""Finds the log files in a folder, and reads the JSON values or the table rows in each."""

import csv
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...calibration.csv_header import HEADER_WITHIN, find_header
from . import limits
from .fields import MESSAGES, REWARDS, TASKS

TABLES = (".csv", ".tsv", ".parquet")
_JSON_LINES = (".jsonl", ".ndjson")
KINDS = (*_JSON_LINES, ".json", ".traj", ".eval", *TABLES)
PROXY_MARK = "proxy.json"
"""The file that marks a folder of `doomcut serve`."""
PROXY_LOGS = ("transcripts.jsonl", "transcripts-abort.jsonl")
"""That folder's logs of shadow mode and of abort mode."""
_USUAL_COLUMNS = (*TASKS, *REWARDS, *MESSAGES, "id", "prompt", "completion", "response", "input", "output")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|lzma|zst|zip)$", re.IGNORECASE)
_DOCUMENT = "one JSON value. Save each record on a line of its own"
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
        return line[-1:] in ("\n", "\r", b"\n") or limits.parse_json(line) is not None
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
        lines = _lines(path, limits.LARGEST_RECORD)
        whole_lines = (line for line in lines if not line.startswith("{") or is_whole(line))
        yield from _json_values(whole_lines, limits.MOST_VALUES)
    elif kind(path) in _JSON_LINES:
        yield from _json_values(_lines(path, limits.LARGEST_RECORD), limits.MOST_VALUES)
    else:
        # One value may hold all the records. It can hardly take less than two bytes of the disk for each.
        most_values = max(limits.MOST_VALUES, path.stat().st_size // 2)
        yield from _json_values(_lines(path, limits.LARGEST_DOCUMENT), most_values)


def rows(path: Path) -> Iterator[tuple[str, list[Any]]]:
    """The header, and then the rows that are not empty."""
    if kind(path) == ".parquet":
        import pyarrow.parquet as pq

        with _opened(path, mode="rb") as file:
            table = pq.ParquetFile(file)
            yield "", table.schema_arrow.names
            records = _parquet_records(table, size=path.stat().st_size)
            yield from ((f"row {number}", list(row.values())) for number, row in enumerate(records, 1))
        return
    lines = _lines(path, limits.LARGEST_RECORD)
    first_lines = list(islice(lines, HEADER_WITHIN))
    above, delimiter = find_header(first_lines, _USUAL_COLUMNS, at_least=2)
    csv.field_size_limit(limits.LARGEST_RECORD)  # a whole episode is one cell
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


def _parquet_records(table: Any, size: int) -> Iterator[dict[str, Any]]:
    """Parquet stores a repeated value once, so its true size shows only as it is read."""
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    columns = [group.column(index) for group in groups for index in range(group.num_columns)]
    limits.check_expansion(sum(group.total_byte_size for group in groups), size)
    limits.check_expansion(8 * sum(column.num_values for column in columns), size)
    # No row is larger than its group, so this many rows are safe to read at once.
    largest_group = max((group.total_byte_size for group in groups), default=0)
    at_once = min(256, 1 + limits.LARGEST_RECORD // (1 + largest_group))
    expanded = 0
    for batch in table.iter_batches(at_once):
        expanded += batch.nbytes
        limits.check_expansion(expanded, size)
        yield from batch.to_pylist()


@contextmanager
def _opened(path: Path, **options: Any) -> Iterator[Any]:
    from fsspec.implementations.local import LocalFileSystem
    from fsspec.utils import infer_compression

    # Unlike fsspec.open, this takes brackets and stars in a name literally.
    open_file = partial(LocalFileSystem().open, str(path), compression="infer")
    try:
        compression = infer_compression(path.name)
        if compression == "zip":
            _check_one_member(path)
        if compression:  # Measuring it first makes a refusal quick, and takes no memory.
            with open_file(mode="rb") as file:
                expanded = 0
                for block in iter(partial(file.read, limits.MIB), b""):
                    expanded += len(block)
                    limits.check_expansion(expanded, path.stat().st_size)
        with open_file(**options) as file:
            yield file
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # each decompressor has an error of its own
        raise ValueError(f"the file is damaged or cannot be read ({error})") from None


def _check_one_member(path: Path) -> None:
    """Only an archive's first member would be read. macOS adds its own notes after a file."""
    with zipfile.ZipFile(path) as archive:
        if any(not name.startswith("__MACOSX/") for name in archive.namelist()[1:]):
            raise ValueError("it is an archive of a folder or of several files; unpack it first")


def _lines(path: Path, longest: int) -> Iterator[str]:
    what = "a record" if longest == limits.LARGEST_RECORD else _DOCUMENT
    with _opened(path, mode="rt", encoding="utf-8-sig", newline="") as file:
        read = 0
        try:
            for line in iter(partial(file.readline, longest + 1), ""):
                read += 1
                if len(line) > longest:
                    with naming(f"line {read}"):
                        limits.check_size(len(line), longest, what)
                yield line
        except UnicodeDecodeError as error:
            number = read + error.object.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {number}: it is not UTF-8 text; save the file in UTF-8") from None


def _json_values(lines: Iterator[str], most_values: int) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            with naming(f"line {number}"):
                limits.check_structure(line, most_values=most_values)
            yield f"line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            text = line
            if error.pos >= len(line.rstrip()) or error.msg.startswith(("Extra data", "Unexpected UTF-8")):
                text = _rest(chain([line], lines), number, most_values)  # a value may span lines
            yield from _spanning_values(text, number)


def _rest(lines: Iterator[str], number: int, most_values: int) -> str:
    blocks = []
    size = 0
    while size <= limits.LARGEST_DOCUMENT:
        block = "".join(islice(lines, 8))  # few enough to be small, and enough to spare an object a line
        if not block:
            break
        blocks.append(block)
        size += len(block)
    with naming(f"line {number}"):
        limits.check_size(size, limits.LARGEST_DOCUMENT, _DOCUMENT)
        whole = "".join(blocks)
        limits.check_structure(whole, most_values=most_values)
    return whole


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
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # Inspect says what is damaged
        sizes = [member.file_size for member in archive.infolist()]
        limits.check_expansion(sum(sizes), path.stat().st_size)
        limits.check_size(max(sizes, default=0))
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
