"""Opens the episodes that earlier releases stored."""

from typing import Any

_ADDED_COLUMNS = {
    "token_seconds": None,
    "forecasts": (),
    "variances": (),
    "chances": (),
    "skip_below": 0.0,
    "skip_draw": 0.0,
    "within_groups": 1.0,
    "group_weight": 1.0,
    "counts_partial_credit": False,
    "peak": None,
    "messages": None,
}
"""The columns that earlier releases did not write, with the values that hold for their episodes."""


def upgrade_row(row: dict[str, Any]) -> dict[str, Any]:
    return _ADDED_COLUMNS | row
