"""Fits the gate into loops whose trainer takes one number for an episode, by paying the corrected reward."""

from .episode import GatedEpisode
from .gym import GatedEnv

__all__ = ["GatedEnv", "GatedEpisode"]
