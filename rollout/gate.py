"""The contract between the episode loop and whatever decides on aborts."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .types import Verdict


@dataclass(frozen=True)
class Query:
    """An episode after a round. It carries its own history, so a scorer needs no memory of episodes."""

    activation: np.ndarray | None
    """`[width]`, from the gate's layer."""
    behaviour: np.ndarray
    """`[BEHAVIOUR_FEATURES]`."""
    earlier_scores: list[float]
    tokens: list[int]
    """Generated in each round, this one included."""


class Gate(Protocol):
    async def judge(self, query: Query) -> Verdict | None:
        """Answer within a deadline. None means that there is no answer, and the episode plays on."""
        ...
