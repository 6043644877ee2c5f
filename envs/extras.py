"""Imports that only an extra provides."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed; install doomcut with its extra `{extra}`"
        raise ModuleNotFoundError(message, name=error.name) from None
