"""What reading a log returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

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
    success: bool | None = None
    """Whether it succeeded, where the record says so apart from its reward."""
    doubt: str = ""
    """Why a reward of 1 may not mean a success, if so. A fit then needs to be given `success_at`."""
    labels: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The record's other fields, as text. They tell [a copy](#copies) from a rollout that is the same."""
    step: int | None = None
    """The training step in which it ran, where the record or its file's name says."""

    def by_reward(self) -> Self:
        """Return the episode for a caller who says which rewards are successes."""
        return replace(self, success=None, doubt="")


class Transcripts(list[LoggedEpisode]):
    """The episodes in the order of their files, and `notes`: sentences on what was understood or changed."""

    def __init__(
        self, episodes: Iterable[LoggedEpisode] = (), notes: Iterable[str] = (), writer: str = ""
    ) -> None:
        super().__init__(episodes)
        self.notes: list[str] = list(notes)
        self.writer = writer
        """What wrote most of them: verl, TRL, verifiers, proxy, or else an empty text."""
