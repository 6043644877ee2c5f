"""Reads the agent logs that other tools write, and converts their messages to OpenAI's format."""

from .reading import is_score_table, read_transcripts
from .types import LoggedEpisode, Transcripts

__all__ = ["LoggedEpisode", "Transcripts", "is_score_table", "read_transcripts"]
