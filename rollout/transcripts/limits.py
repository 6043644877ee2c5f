"""States the limits on what doomcut reads from files and requests, and enforces them.

Each is far above what real agents write. They turn an input that would exhaust the memory into a quick error.
"""

import json
from typing import Any

import numpy as np

MIB = 2**20
LARGEST_RECORD = 256 * MIB
"""The size of one record of a log."""
LARGEST_DOCUMENT = 1024 * MIB
"""The size of one JSON value that holds many records, such as an array of them."""
LARGEST_REQUEST = 64 * MIB
"""The size of a request to the proxy, once it is decompressed."""
LARGEST_EXPANDED = 512 * MIB
"""Any compressed file may expand to this size."""
LARGEST_RATIO = 200
"""A compressed file may also expand to this many times its own size. Real logs expand 5 to 50 times."""
DEEPEST_NESTING = 200
"""How many lists and objects may be inside each other."""
MOST_VALUES = 16_000_000
"""The values in one record. Once parsed, even an empty list takes 20 times its size as text."""
MOST_REQUEST_VALUES = 1_000_000
MOST_REPLY_VALUES = 4_000_000
"""The proxy holds many requests and replies at once, so its limits are lower."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class LimitError(ValueError):
    """An input is over one of the limits, which the message names."""


def check_size(size: int, limit: int = LARGEST_RECORD, what: str = "a record") -> None:
    if size > limit:
        raise LimitError(f"it is over the limit of {limit // MIB:,} MiB for {what}")


def check_expansion(expanded: int, compressed: int) -> None:
    """Refuse a file of `compressed` bytes that holds at least `expanded`."""
    if expanded > max(LARGEST_EXPANDED, LARGEST_RATIO * compressed):
        raise LimitError(
            f"it expands beyond the limit for a compressed file, which is {LARGEST_EXPANDED // MIB} MiB or "
            f"{LARGEST_RATIO} times its size, whichever is more. If it is a real log, store it uncompressed"
        )


def parse_json(text: str | bytes, *, most_values: int = MOST_VALUES) -> Any:
    """Parse JSON as `json.loads` does, but raise `LimitError` if it is too deep or has too many values."""
    check_structure(text, most_values=most_values)
    return json.loads(text)


def check_structure(text: str | bytes, *, most_values: int = MOST_VALUES) -> None:
    """Check the nesting and the number of values of JSON text, without building any of them."""
    if len(text) <= DEEPEST_NESTING:
        return
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if len(data) <= most_values and data.count(b"[") + data.count(b"{") <= DEEPEST_NESTING:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]  # what is outside the strings
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    if max(len(marks) - np.count_nonzero(closes), np.count_nonzero(closes)) > most_values:
        raise LimitError(f"it is over the limit of {most_values:,} values")
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    if depths.max(initial=0) > DEEPEST_NESTING:
        raise LimitError(f"it is nested beyond the limit of {DEEPEST_NESTING} levels")
