"""Engines turn token ids into token ids, log-probabilities and activations, for many episodes at once."""

from .base import Capabilities, Engine, Generation, ManagedEngine, Request

__all__ = ["Capabilities", "Engine", "Generation", "ManagedEngine", "Request"]
