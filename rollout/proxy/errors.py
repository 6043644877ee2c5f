"""Defines the errors that the proxy answers with, and what it logs of its failures.

A URL, a header or a library's error may hold the user's key, so no text of theirs is ever logged.
"""

import json
import logging
import traceback
from functools import lru_cache
from pathlib import Path
from typing import Any

from aiohttp import web

from ..transcripts.limits import LimitError

log = logging.getLogger(__name__)
warn_once = lru_cache(maxsize=256)(log.warning)


class UnreadableError(ValueError):
    """A request or a reply cannot be read. The error's text says why, and quotes nothing of it."""


class RefusalError(Exception):
    """An error that OpenAI's clients show with its `code`, and Anthropic's with its `error_code`."""

    def __init__(self, status: int, code: str, message: str, fields: dict[str, Any] | None = None) -> None:
        """`fields` stand beside the error in the response."""
        super().__init__(message)
        self.status = status
        self.code = code
        self._fields = fields or {}

    def response(self) -> web.Response:
        error = {
            "message": str(self),
            "type": "server_error" if self.status >= 500 else "invalid_request_error",
            "param": None,
            "code": self.code,
            "details": {"error_code": self.code},
        }
        headers = {} if self.status in (502, 503) else {"X-Should-Retry": "false"}
        body = {"type": "error", "error": error, **self._fields}
        return web.json_response(body, status=self.status, headers=headers)


def abort_error(reason: str) -> RefusalError:
    """No client retries a 400. Some frameworks pass on only an error's text, so that has the code too."""
    return RefusalError(400, "doomcut_aborted", f"{reason} (doomcut_aborted)")


def cause_of(error: Exception) -> str:
    """Say why something could not be read, without quoting any of it."""
    if isinstance(error, UnreadableError | LimitError):
        return str(error)
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
        return "it is not JSON"
    return f"it has an unknown form ({without_text(error)})"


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
