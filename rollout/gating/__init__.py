"""The gate: whether an episode should go on. Any rollout loop can call it. No torch, no Ray."""

from .gate import Gate
from .outcome import Outcome, advantages
from .session import Decision, Session

__all__ = ["Decision", "Gate", "Outcome", "Session", "advantages"]
