"""The gate inside loops whose trainers take one number for an episode. None of this loads torch or Ray."""

from .episode import GatedEpisode
from .gym import GatedEnv

__all__ = ["GatedEnv", "GatedEpisode"]
