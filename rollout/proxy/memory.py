"""Bounds the memory that open episodes and requests in flight take together."""

import sys
from typing import Any, NamedTuple

from .errors import RefusalError, warn_once

GIB = 2**30
DEFAULT_GIB = 4.0
_MEDIA = ("url", "image_url", "data", "file_data")
"""The APIs put images, sounds and files under these keys."""


class Footprint(NamedTuple):
    size: int = 0
    """The bytes that it takes in memory."""
    characters: int = 0
    """The length of its text, without images and other files."""

    def plus(self, values: list[Any]) -> "Footprint":
        """Return this footprint with that of some parsed JSON."""
        size = self.size
        characters = self.characters
        pending = list(values)
        while pending:
            value = pending.pop()
            size += sys.getsizeof(value)
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, list):
                pending += value
            elif isinstance(value, dict):
                for key, each in value.items():
                    size += len(key)
                    if key in _MEDIA and isinstance(each, str) and each.isascii():
                        size += len(each)
                    else:
                        pending.append(each)
        return Footprint(size=size, characters=characters)


class Memory:
    """Counts bytes. Only the event loop's thread may use it."""

    def __init__(self, gib: float = DEFAULT_GIB) -> None:
        self.held = 0
        self._gib = gib

    def check(self, more: int, *, opens_episode: bool = False) -> None:
        """Refuse what does not fit. Half is kept for the open episodes, so that they can reach their ends."""
        share = 0.5 if opens_episode else 1
        if more <= 0 or self.held + more <= share * self._gib * GIB:
            return
        limit = "half of --memory" if opens_episode else "--memory"
        cause = f"the open episodes and the requests in flight would take over {limit} ({self._gib:g} GiB)"
        warn_once("Requests are refused for now, since %s", cause)
        message = (
            f"The request is refused, since {cause}. Nothing has changed, so send it again once other "
            "episodes have their rewards, or raise --memory."
        )
        raise RefusalError(503, "doomcut_memory", message)
