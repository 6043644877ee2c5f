"""Shows a benchmark's results as a table, in the terminal or in Markdown."""

from dataclasses import dataclass

from rich import box
from rich.table import Table

from doomcut.scripts.console import results, say


@dataclass(frozen=True)
class Sheet:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    """How to read it."""

    def markdown(self) -> str:
        alignment = ["---"] + ["--:"] * (len(self.header) - 1)
        table = "".join(f"| {' | '.join(row)} |\n" for row in [self.header, alignment, *self.rows])
        return f"## {self.title}\n\n{table}\n{self.note}\n"


def print_sheet(sheet: Sheet) -> None:
    table = Table(*sheet.header, box=box.HORIZONTALS, collapse_padding=True, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
        column.overflow = "fold"
    for row in sheet.rows:
        table.add_row(*row)
    results.print(f"\n{sheet.title}", style="bold")
    results.print(table)
    if sheet.note:
        say(sheet.note)
