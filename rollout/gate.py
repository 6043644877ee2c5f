"""The contract between the episode loop and whatever decides on aborts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .types import Turn, Verdict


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
    rule: int | None = None
    """For an online gate, which gets the activation as `[layers, width]`."""
    coin: float | None = None
    """For an online gate, until the first flag: the episode is audited if this is under the chance given."""


class Gate(Protocol):
    async def judge(self, query: Query) -> Verdict | None:
        """Answer within a deadline. None means that there is no answer, and the episode plays on."""
        ...


@dataclass(frozen=True)
class Reading:
    logit: float
    """The log-odds of failure, before calibration."""
    tokens: int
    seconds: float


class Reader(Protocol):
    """An auditor. Its logit goes to the gate in place of an activation."""

    async def read(self, episode_id: str, first_observation: str, steps: Sequence[Turn]) -> Reading: ...

    def release(self, episode_id: str) -> None: ...
