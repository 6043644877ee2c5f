"""Defines the form in which every scorer is stored, and applies the scorers that are not `combined`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, model_validator
from scipy.special import expit

from .combined import Combined
from .features import BEHAVIOUR_FEATURES, OWN_SIGNAL

ScorerKind = Literal["combined", "behaviour", "stack"]
"""`combined` reads everything that it is given, and `behaviour` is `combined` without hidden states.
`stack` is the scorer of the published method."""


class TurnModels(BaseModel, frozen=True):
    """Holds a linear model for each of the first turns. The last one serves every later turn too."""

    weights: list[list[FiniteFloat]]
    """`[models, inputs + 1]`, for inputs that are not standardised. The last column is the intercept."""

    @cached_property
    def matrix(self) -> np.ndarray:
        return np.array(self.weights)

    def outputs(self, turns: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Apply each row's model to `[rows, inputs]`."""
        by_model = inputs @ self.matrix[:, :-1].T + self.matrix[:, -1]
        model = np.minimum(turns, len(self.weights)) - 1
        return by_model[np.arange(len(model)), model]


class Scorer(BaseModel, frozen=True):
    """A fitted scorer: an optional probe, whose output feeds either `combined` or a logistic `head`."""

    layer: int | None = None
    probe: TurnModels | None = None
    """A linear model of the hidden state at `layer`."""
    features: tuple[str, ...] = ()
    """The behaviour features and the caller's signals that the scorer needs."""
    judge: str | None = None
    """The model whose reading is among the `features`, as the signal `judge`."""
    combined: Combined | None = None
    head: TurnModels | None = None
    """A logistic model of the `features`, followed by the probe's output if there is a probe."""
    stack: bool = False
    """Whether the head reads plain counts, as the published method does, in place of their logarithms."""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        built_in = {name for name in self.features if not name.startswith(OWN_SIGNAL)}
        unknown = sorted(built_in - BEHAVIOUR_FEATURES.keys())
        if unknown:
            raise ValueError(f"unknown behaviour features {unknown}; upgrade doomcut")
        if not (self.probe or self.head or self.combined) or (self.probe is None) != (self.layer is None):
            raise ValueError("a scorer needs a probe with its layer, a head, or both")
        if self.probe and self.probe.matrix.ndim != 2:
            raise ValueError("the probe has no weights")
        if self.head and self.head.matrix.shape[1:] != (len(self.features) + bool(self.probe) + 1,):
            raise ValueError("the head's weights do not match its features")
        return self

    def score(
        self, turns: np.ndarray, signals: Mapping[str, np.ndarray], activations: np.ndarray | None
    ) -> np.ndarray:
        """Return the chance of failure for `[rows]` turns and signals, and `[rows, width]` hidden states."""
        if self.combined:
            raise ValueError("the scorer `combined` reads an episode's text; apply it with doomcut.Gate.load")
        columns = [as_count(name, signals[name]) if self.stack else signals[name] for name in self.features]
        if self.probe:
            assert activations is not None
            columns.append(self.probe.outputs(turns, activations))
        if self.head:
            inputs = np.reshape(columns, (len(columns), len(turns))).T
            logits = self.head.outputs(turns, inputs)
        else:
            logits = columns[-1]
        return np.where(np.isfinite(logits), expit(logits), np.nan)


def as_count(feature: str, values: np.ndarray) -> np.ndarray:
    """Undo the logarithm that our features take of a count."""
    return values if feature == "logprob" else np.exp(values)
