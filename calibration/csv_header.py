"""Finds the header and the delimiter of a CSV file, for tables of scores and for logs alike.

`csv.Sniffer` cannot do it: it fails on a title above the header, and on cells that hold whole conversations.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

HEADER_WITHIN = 50
"""The header is looked for in this many lines. Those above it may hold a title, comments or `sep=;`."""
DELIMITERS = ",;\t|"


def find_header(lines: Iterable[str], columns: Iterable[str], at_least: int) -> tuple[int, str]:
    """Return the index of the header among the `lines`, and its delimiter.

    The header is the first line that names `at_least` of the `columns`. A table may have names of its own,
    so if no line does, it is the first line that holds anything.
    """
    wanted = {folded(name) for name in columns}
    filled = [(index, line) for index, line in enumerate(lines) if not re.fullmatch(r"(sep=.)?\s*", line)]
    for index, line in filled:
        if "{" in line:  # it holds JSON, whose text may mention any name
            continue
        for delimiter in DELIMITERS:
            cells = (cell.strip().strip('"') for cell in line.split(delimiter))
            if len(wanted.intersection(map(folded, cells))) >= at_least:
                return index, delimiter
    index, line = filled[0] if filled else (0, "")
    return index, max(DELIMITERS, key=line.count)


@lru_cache(1024)
def folded(name: str) -> str:
    """Drop the case and the separators of a column's name, since spreadsheets change those."""
    return re.sub(r"[\s_-]", "", name).lower()
