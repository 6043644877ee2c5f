"""Gymnasium's `Text` holds a fixed alphabet and a bounded length. Pages and replies have neither."""

from typing import Any

from gymnasium.spaces import Text


class AnyText(Text):
    """Holds every string, and samples short ones."""

    def __init__(self) -> None:
        super().__init__(max_length=64)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)
