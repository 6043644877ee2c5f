"""The scores of finished episodes, turn by turn."""

import sys
import zlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .types import Cost

NEVER_FLAGGED = -sys.float_info.max
"""The highest value of a success that had no scored decision. No threshold can lose it."""


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """The scores of finished episodes, from `read_scores`. Every array has one row for each episode."""

    task: np.ndarray
    """The task's name."""
    unit: np.ndarray
    """Episodes that share a unit are not independent. It is usually the task."""
    success: np.ndarray
    """Whether the episode succeeded."""
    rounds: np.ndarray
    """How many turns it ran."""
    scores: np.ndarray
    """`[episodes, turns]`. High means doomed. Those of an episode's last turn and beyond are never read."""
    tokens: np.ndarray
    """`[episodes, turns]`: the tokens generated in each turn, and 0 past the episode's end."""
    prefilled: np.ndarray | None = None
    """`[episodes, turns]`: the prompt tokens computed for each turn, where they are known."""
    priorities: np.ndarray | None = None
    """`[episodes, turns]`, from a scorer that gives its own priorities, as `combined` does."""
    in_sample: np.ndarray | None = None
    """`[episodes, turns]`: where `priorities` are out of fold, those of the scorer that was fitted on all."""
    unscored: np.ndarray | None = None
    """`[episodes, turns]`: where a scorer had nothing to read. The score is NaN, and the episode runs on."""

    def __len__(self) -> int:
        return len(self.task)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, **{name: field[rows] for name, field in vars(self).items() if field is not None})

    @property
    def turn_numbers(self) -> np.ndarray:
        """`[turns]`: the number of each column's turn, from 1."""
        return np.arange(1, self.tokens.shape[1] + 1)

    @property
    def decisions(self) -> np.ndarray:
        """`[episodes, turns]`: true where the episode went on after the turn, so a gate could stop it."""
        return self.turn_numbers < self.rounds[:, None]

    @property
    def remaining(self) -> np.ndarray:
        """`[episodes, turns]`: the tokens generated after each turn."""
        return self.cost_after("generated")

    def costs(self, cost: Cost) -> np.ndarray:
        """Give the `[episodes, turns]` tokens that count under this cost."""
        if cost == "generated":
            return self.tokens
        if self.prefilled is None:
            raise ValueError("the cost `total` needs a column `prefilled`, with each turn's prompt tokens")
        return self.tokens + self.prefilled

    def cost_after(self, cost: Cost) -> np.ndarray:
        costs = self.costs(cost)
        return costs.sum(axis=1, keepdims=True) - costs.cumsum(axis=1)

    def checksum(self) -> int:
        """Hash the scores and the outcomes, whatever the order of the episodes."""
        return zlib.crc32(np.sort(self.scores[self.decisions]).tobytes(), int(self.success.sum()))

    def check_scores(self) -> None:
        needed = self.decisions if self.unscored is None else self.decisions & ~self.unscored
        if not np.isfinite(self.scores[needed]).all():
            raise ValueError("every turn but an episode's last needs a finite score")

    def highest_by_success(self, values: np.ndarray) -> np.ndarray:
        """Give each success's highest value at a decision. A threshold below it loses that success."""
        values = values.astype(float)
        return np.fmax.reduce(values, axis=1, where=self.decisions, initial=NEVER_FLAGGED)[self.success]
