"""Keeps the generated regions of docs/reference/*.md up to date. `make reference` runs it.

A region starts with a comment that says what it holds, and ends with `<!-- end generated -->`. The rest of a
page is written by hand and is left alone.

    <!-- generated: api doomcut.Gate start save -layer -->   an object, members to show, and one to hide
    <!-- generated: settings -->                             or: configs, commands, metrics, versions
"""

from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
REFERENCE = CHECKOUT / "docs" / "reference"
