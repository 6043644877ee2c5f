"""The engines, which generate the policy's replies with their log-probabilities and hidden states."""

from .base import Capabilities, Engine, Generation, ManagedEngine, Request

__all__ = ["Capabilities", "Engine", "Generation", "ManagedEngine", "Request"]
