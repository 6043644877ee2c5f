"""Defines the errors that the proxy answers with, and what it logs of its failures.

A URL, a header or a library's error may hold the user's key, so no text of theirs is ever logged.
"""

import logging
import traceback
from functools import lru_cache
from pathlib import Path

from aiohttp import web

log = logging.getLogger(__name__)
warn_once = lru_cache(maxsize=256)(log.warning)


class RefusalError(Exception):
    """An error in the form of OpenAI's, whose clients show its `code`."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def response(self) -> web.Response:
        retry = self.status == 502
        kind = "server_error" if retry else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        headers = {} if retry else {"X-Should-Retry": "false"}
        return web.json_response({"error": error}, status=self.status, headers=headers)


def abort_error(reason: str) -> RefusalError:
    """No client retries a 400. Some frameworks pass on only an error's text, so that has the code too."""
    return RefusalError(400, "doomcut_aborted", f"{reason} (doomcut_aborted)")


def without_text(error: BaseException) -> str:
    """Describe an error by its type and its place alone."""
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(f" at {Path(each.filename).name}:{each.lineno}" for each in frames)


def server_log() -> logging.Logger:
    """Return a logger for aiohttp, whose own would quote a header that it cannot parse."""

    def divert(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            warn_once("A request could not be handled: %s", without_text(record.exc_info[1]))
        return False

    logger = logging.Logger("aiohttp", logging.WARNING)
    logger.addFilter(divert)
    return logger
