"""What scorers read."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .features import BEHAVIOUR_FEATURES

ScorerKind = Literal["probe", "behaviour", "both", "auditor", "combined", "stack"]
"""A scorer reads the activation; the behaviour features; the probe's score beside those features; what a
second language model makes of the episode; or all that is free, with the text and the task's history.
`stack` is the published method's."""


@dataclass(frozen=True)
class Rounds:
    """One row for each round of each episode that went on after it: the moments at which a gate decides."""

    task: np.ndarray
    """Or its sampling unit. Cross-validation keeps the rows of each together."""
    round: np.ndarray
    """From 1."""
    failed: np.ndarray
    """The episode's eventual outcome."""
    behaviour: np.ndarray
    """`[rows, features]`."""
    activations: dict[int, np.ndarray]
    """Layer to `[rows, width]`."""
    auditor: tuple[str, np.ndarray] | None = None
    """A model's name, and its `[rows]` log-odds of failure."""
    weight: np.ndarray | None = None
    """How many episodes each row stands for, where aborts hid some outcomes."""
    features: tuple[str, ...] = BEHAVIOUR_FEATURES

    def take(self, rows: np.ndarray) -> "Rounds":
        return replace(
            self,
            **{name: field[rows] for name, field in vars(self).items() if isinstance(field, np.ndarray)},
            activations={layer: states[rows] for layer, states in self.activations.items()},
            auditor=self.auditor and (self.auditor[0], self.auditor[1][rows]),
        )
