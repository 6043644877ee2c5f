"""What is remembered of an episode once its messages are gone."""

import json
from dataclasses import dataclass
from typing import Self

from ..gating import Outcome

REMEMBERED = 2**15
"""The latest episodes, whose outcomes can still be asked for."""


@dataclass
class Ending:
    episode: str
    examples: int
    """The assistant messages in its first request."""
    outcome: Outcome | None = None
    """None if it was lost."""
    stop: str = ""
    """Why the gate aborted it."""
    collected: bool = True
    """False from an abort until the agent asks for its outcome. Its name is not free before that."""

    def line(self) -> bytes:
        fields = {"episode": self.episode, "examples": self.examples, "stop": self.stop}
        return json.dumps(fields | {"outcome": self.outcome and vars(self.outcome)}).encode() + b"\n"

    @classmethod
    def read(cls, line: bytes) -> Self:
        fields = json.loads(line)
        return cls(**fields | {"outcome": fields["outcome"] and Outcome(**fields["outcome"])})


def remember(endings: dict[str, Ending], ending: Ending) -> None:
    endings.pop(ending.episode, None)
    endings[ending.episode] = ending
    if len(endings) > REMEMBERED:
        del endings[next(iter(endings))]
