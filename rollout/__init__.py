"""The gate, the collector and the trainer plugins. Importing this loads neither Ray nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .collector import Collector
    from .config import Config
    from .config.files import load_config
    from .storage.runs import read_episodes
    from .types import Episode, EpisodeSpec, Group, StopReason, Turn, TurnStatus

_LATE = {
    "Collector": "collector",
    "Config": "config",
    "load_config": "config.files",
    "read_episodes": "storage.runs",
    **dict.fromkeys(["Episode", "EpisodeSpec", "Group", "StopReason", "Turn", "TurnStatus"], "types"),
}
"""Each name is imported from its module on first use, so that a program loads only what it needs."""

__all__ = [
    "Collector",
    "Config",
    "Episode",
    "EpisodeSpec",
    "Group",
    "StopReason",
    "Turn",
    "TurnStatus",
    "load_config",
    "read_episodes",
]


def __getattr__(name: str) -> object:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LATE[name]}", __name__), name)
