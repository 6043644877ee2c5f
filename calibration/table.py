"""Scores of finished episodes, round by round."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """Every field has one row for each episode."""

    task: np.ndarray
    unit: np.ndarray
    """The sampling unit: episodes that share one are not independent. Usually the task."""
    success: np.ndarray
    rounds: np.ndarray
    """How many the episode played."""
    scores: np.ndarray
    """`[episodes, rounds]`; high means doomed. Those of an episode's last round and beyond are never read."""
    tokens: np.ndarray
    """`[episodes, rounds]`, generated in each round; 0 past the episode's end."""

    def __len__(self) -> int:
        return len(self.task)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def decisions(self) -> np.ndarray:
        """`[episodes, rounds]`: true where the episode went on after the round, so a gate could stop it."""
        return np.arange(1, self.tokens.shape[1] + 1) < self.rounds[:, None]

    @property
    def remaining(self) -> np.ndarray:
        """`[episodes, rounds]`: the tokens generated after each round."""
        return self.tokens.sum(axis=1, keepdims=True) - self.tokens.cumsum(axis=1)
