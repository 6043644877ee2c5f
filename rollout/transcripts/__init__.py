"""Reads the logs that other tools write. `files` gives records, and `formats` finds the episode in each."""

from .reading import is_score_table, read_transcripts
from .types import LoggedEpisode, Transcripts

__all__ = ["LoggedEpisode", "Transcripts", "is_score_table", "read_transcripts"]
