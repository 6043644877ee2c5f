"""Engines turn token ids into token ids, log-probabilities and activations, for many episodes at once."""

from .base import Engine, Generation, Request

__all__ = ["Engine", "Generation", "Request"]
