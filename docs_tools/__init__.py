"""Keeps the generated regions of docs/reference/*.md up to date. `make reference` runs it.

A region starts with a comment that says what it holds, and ends with `<!-- end generated -->`. The rest of a
page is written by hand and is left alone.

    <!-- generated: api doomcut.Gate start save -->      an object, and the members to show after it
    <!-- generated: api-without-constructor NAME -->     the same, for a class that users never construct
    <!-- generated: api-without-attributes NAME -->      the same, for a class whose fields are internal
    <!-- generated: settings -->                         or: configs, commands, metrics, versions
"""

from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
REFERENCE = CHECKOUT / "docs" / "reference"
