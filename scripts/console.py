"""Where the commands write. Markup is off, so that text from users and models is shown as it is."""

import logging

from rich.console import Console

results = Console(markup=False, emoji=False, highlight=False)
messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


class _Handler(logging.Handler):
    """Prints through the console, and so above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        messages.print(record.getMessage(), style=style, soft_wrap=True)


def show_logs() -> None:
    logger = logging.getLogger("doomcut")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
