"""Finds the generated regions of a page, and fills each with what its opening comment names."""

import re
from collections.abc import Callable

from . import tables
from .python_api import describe

START = "<!-- generated: "
END = "<!-- end generated -->"
REGION = re.compile(rf"^{START}([^\n]*) -->\n.*?^{END}$", re.MULTILINE | re.DOTALL)

WRITERS: dict[str, Callable[..., str]] = {
    "api": describe,
    "commands": tables.commands,
    "configs": tables.configs,
    "metrics": tables.metrics,
    "settings": tables.settings,
    "versions": tables.versions,
}


def refreshed(page: str) -> str:
    """Return the text of a page with every region written anew from the source."""
    # A region without an end would swallow the prose up to the end of the next one.
    if page.count(START) != len(REGION.findall(page)):
        raise ValueError(f"a generated region has no {END}")
    return REGION.sub(_filled, page)


def _filled(region: re.Match[str]) -> str:
    request = region.group(1)
    kind, *arguments = request.split()
    body = WRITERS[kind](*arguments)
    return f"{START}{request} -->\n\n{body.strip()}\n\n{END}"
