"""Runs each episode's environment on its own thread or process, so that it holds up no other episode."""

from .guard import EnvError, describe
from .host import Host

__all__ = ["EnvError", "Host", "describe"]
