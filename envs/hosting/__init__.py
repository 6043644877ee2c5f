"""Runs each episode's environment on its own thread or process, so that it holds up no other episode."""

from .host import Host
from .player import EnvError, describe

__all__ = ["EnvError", "Host", "describe"]
