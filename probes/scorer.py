"""Fitted scorers, in the plain form in which they are stored and applied."""

from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, model_validator
from scipy.special import expit

from .combined import Combined
from .features import BEHAVIOUR_FEATURES, OWN_SIGNAL
from .types import Rounds, ScorerKind

STACK_FEATURES = ("logprob", "reply_tokens", "context_tokens", "errors")
"""Those that Ruan et al. set beside the probe's logit."""


def as_counts(columns: np.ndarray, features: tuple[str, ...]) -> np.ndarray:
    """The published stack reads plain counts, where our features are logarithms."""
    return np.where([name == "logprob" for name in features], columns, np.exp(columns))


class RoundModels(BaseModel, frozen=True):
    """A logistic model for each of the first rounds. The last one serves every later round too."""

    weights: list[list[FiniteFloat]]
    """`[models, inputs + 1]`, for inputs that are not standardised; the last column is the intercept."""
    regularisation: float
    """scikit-learn's C."""

    @cached_property
    def matrix(self) -> np.ndarray:
        return np.array(self.weights)

    def logits(self, rounds: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """`[rows]` and `[rows, inputs]` to the log-odds of failure."""
        model = np.minimum(rounds, len(self.weights)) - 1
        return (inputs @ self.matrix[:, :-1].T + self.matrix[:, -1])[np.arange(len(model)), model]


class Scorer(BaseModel, frozen=True):
    layer: int | None = None
    probe: RoundModels | None = None
    """Reads the activation at `layer`, or the `auditor`'s logit as if that were an activation of width 1."""
    auditor: str | None = None
    features: tuple[str, ...] = ()
    head: RoundModels | None = None
    """Reads `features`, and after them the probe's logit if there is a probe."""
    stack: bool = False
    """Whether the head reads its features `as_counts`."""
    combined: Combined | None = None
    """In place of a head. It also reads the text, so only a gate can apply it."""

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if unknown := {name for name in self.features if not name.startswith(OWN_SIGNAL)} - {
            *BEHAVIOUR_FEATURES
        }:
            raise ValueError(f"unknown behaviour features {sorted(unknown)}; upgrade doomcut")
        unprobed = self.layer is None and not self.auditor
        if not (self.probe or self.head or self.combined) or (self.probe is None) != unprobed:
            raise ValueError("a scorer needs a probe with its layer, a head, or both")
        if self.probe and self.probe.matrix.ndim != 2:
            raise ValueError("the probe has no weights")
        if self.head and self.head.matrix.shape[1:] != (len(self.features) + bool(self.probe) + 1,):
            raise ValueError("the head's weights do not match its features")
        return self

    @property
    def kind(self) -> ScorerKind:
        if self.auditor:
            return "auditor"
        if self.combined or self.stack:
            return "combined" if self.combined else "stack"
        return "behaviour" if self.probe is None else "probe" if self.head is None else "both"

    def read(self, rounds: Rounds) -> np.ndarray:
        """The score of each row."""
        judged = rounds.auditor and rounds.auditor[1][:, np.newaxis]
        probed = judged if self.layer is None else rounds.activations[self.layer]
        return self.score(rounds.round, rounds.behaviour, probed, rounds.features)

    def score(
        self,
        rounds: np.ndarray,
        behaviour: np.ndarray,
        activations: np.ndarray | None,
        features: tuple[str, ...] = BEHAVIOUR_FEATURES,
    ) -> np.ndarray:
        """The probability of failure for `[rows]`, `[rows, features]` and `[rows, width]`."""
        if self.combined:
            raise ValueError("the scorer `combined` reads an episode's text; apply it with doomcut.Gate.load")
        own = behaviour[:, [features.index(name) for name in self.features]]
        columns = [as_counts(own, self.features) if self.stack else own]
        if self.probe:
            assert activations is not None
            columns.append(self.probe.logits(rounds, activations))
        logits = self.head.logits(rounds, np.column_stack(columns)) if self.head else columns[-1]
        return np.where(np.isfinite(logits), expit(logits), np.nan)
