"""What the trainer needs from whatever runs its episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ...gating import Gate
from ...gating.outcome import Outcome
from ...gating.scale import Scale
from ...gating.types import Metrics
from .ranks import Ranks

Row = dict[str, Any]  # of the data set
Rows = list[Row]  # each repeated for every episode of its group
Conversation = list[dict[str, Any]]
Tensors = dict[str, Any]  # a batch as TRL's loss takes it


@dataclass(frozen=True)
class Rollouts:
    """One generated and scored batch. Without `outcomes`, TRL's own advantages stand."""

    tensors: Tensors  # of this rank
    metrics: Metrics = field(default_factory=dict)  # on rank 0
    outcomes: Sequence[Outcome] = ()  # of all ranks, group after group
    rewards: np.ndarray = field(default_factory=lambda: np.empty(0))  # as `RolloutLoop.score` returned them
    turn_starts: Sequence[Sequence[int]] = ()  # where each reply begins in this rank's completions
    scale: Scale | None = None  # from earlier batches
    gate_seconds: float = 0.0


class RolloutLoop(Protocol):
    """Runs a trainer's episodes under a gate. Every rank has one, and calls it in step with the others."""

    gate: Gate
    devices: float  # those that generate, beside the trainer's own
    totals_prefix: str  # of the metrics that are totals over the run, and so must not be averaged
    samples_from_policy: bool  # whether the sampler masks no token that the trainer's log-probabilities allow
    needs_sampler_ratio: bool  # whether the loss needs TRL's importance ratio for vLLM, though TRL runs none
    stale: bool  # whether episodes may come from older weights than the trainer's

    def attach(self, trainer: Any, ranks: Ranks) -> list[str]:
        """Finish setting up, once TRL has built the trainer. Return any warnings for the user."""
        ...

    def run(self, rows: Rows, generate_and_score: Callable[[Rows], Tensors]) -> Rollouts:
        """Run the episodes of this rank's `rows`. `generate_and_score` is TRL's, and calls `score`."""
        ...

    def score(self, calculate: Callable[[], torch.Tensor], prompts: Any, completions: Any) -> torch.Tensor:
        """Return TRL's `calculate()`, `[episodes of all ranks, functions]`, with NaN for no reward."""
        ...

    def save_gate(self, folder: Path) -> None: ...

    def restore_gate(self, folder: Path) -> None: ...

    def close(self) -> None: ...
