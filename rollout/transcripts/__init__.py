"""`doomcut.read_transcripts` reads the agent logs that other tools write, as do `doomcut evaluate` and
`doomcut calibrate`. It finds each episode's task, reward and messages, and converts the messages to OpenAI's
format. A *turn* is one assistant message and the messages that answer it.
"""

from .reading import is_score_table, read_transcripts
from .types import LoggedEpisode, Transcripts

__all__ = ["LoggedEpisode", "Transcripts", "is_score_table", "read_transcripts"]
