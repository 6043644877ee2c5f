"""Where the commands write. Markup is off, so that text from users and models is shown as it is."""

import logging
import re
import textwrap
from typing import Any

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters by which a log could move the cursor, retitle a window or reorder a line."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        shown = printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)
        return super().render_str(shown, **options)


results = _Console(markup=False, emoji=False, highlight=False)
messages = _Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(text: str, bullet: bool = False, style: str | None = None) -> None:
    """A paragraph of our own. Lines break only at spaces, so that an option or a path can be copied."""
    indents = {"initial_indent": "- ", "subsequent_indent": "  "} if bullet else {}
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False, **indents}
    results.print(textwrap.fill(text, min(results.width, 100), **options), style=style, soft_wrap=True)


class _Handler(logging.Handler):
    """Prints through the console, and so above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        messages.print(record.getMessage(), style=style, soft_wrap=True)


def show_logs() -> None:
    logging.raiseExceptions = False  # or W&B's own log prints a traceback for each line on a full disk
    logger = logging.getLogger("doomcut")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
