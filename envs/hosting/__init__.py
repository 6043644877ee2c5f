"""Where an episode's environment runs, so that nothing that it does can lose a record."""

from .host import Host
from .player import EnvError, describe

__all__ = ["EnvError", "Host", "describe"]
