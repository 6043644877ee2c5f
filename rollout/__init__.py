"""Collecting episodes on Ray. Importing this loads neither Ray nor torch."""

from .collector import Collector
from .config import Config
from .config.files import load_config
from .storage.runs import read_episodes
from .types import Episode, EpisodeSpec, Group, StopReason, Turn, TurnStatus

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
