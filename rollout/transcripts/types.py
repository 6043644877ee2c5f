"""What reading a log returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class LoggedEpisode:
    """One episode of a log."""

    task: str
    """The task's name."""
    unit: str
    """Episodes that share a unit stay together when logs are split. It is the task, unless the record says.
    """
    reward: float | None
    """None where the record has none, or ended in an error of the harness."""
    messages: list[Message]
    """In OpenAI's format. Each assistant message is a turn: examples in a prompt have the role `user`."""
    source: str
    """Its file and place, such as "rollouts.jsonl, line 12"."""
    aborted: bool = False
    """Whether the record says that a gate aborted it."""
    group: str | None = None
    """With the task, it names the rollouts that were made together, where the record says."""


class Transcripts(list[LoggedEpisode]):
    """The episodes in the order of their files, and `notes`: sentences on what was understood or changed."""

    def __init__(self, episodes: Iterable[LoggedEpisode] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(episodes)
        self.notes: list[str] = list(notes)
