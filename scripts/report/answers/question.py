"""Defines `Question`: the job that an evaluation is for, with the figures that only that job needs."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from ....calibration.files import read_versioned, write_json
from ....calibration.training_forecast import TrainingForecast
from ..stories import Masked

Purpose = Literal["training", "collection", "evaluation"]
Kind = Literal["run", "table", "logs"]


class Outlook(BaseModel):
    """What a rule did to held-out episodes, without audits. Each list has a value for each split."""

    recall: list[float] = []
    saved: list[float] = []
    flagged: list[float] = []
    """The share of the episodes that it stopped."""
    hard_successes: int = 0
    hard_kept: int = 0
    """These two count the successes of the hardest kind, over all the splits."""

    def with_audits(self, audits: float) -> Self:
        """Audits give back their share of the lost successes and of the saved tokens."""
        recall = [1 - (1 - audits) * (1 - each) for each in self.recall]
        saved = [(1 - audits) * each for each in self.saved]
        return self.model_copy(update={"recall": recall, "saved": saved})

    @property
    def mean_recall(self) -> float:
        return float(np.mean(self.recall))

    @property
    def mean_saved(self) -> float:
        return float(np.mean(self.saved))

    @property
    def gain(self) -> float:
        """The successes per token, against a job without aborts."""
        return self.mean_recall / max(1e-9, 1 - self.mean_saved)


class Limit(BaseModel, frozen=True):
    """A simple rule at one limit, with its own figures on all the episodes."""

    rule: str
    count: int
    recall: float
    saved: float


class Yields(BaseModel, frozen=True):
    """The best that doomcut and the simple rules can do, in successes per token."""

    curve: dict[float, Outlook]
    """doomcut's figures at each recall target."""
    target: float
    gate: Outlook
    """doomcut's figures at the target that each split chose without its test part. `target` is the median."""
    limit: Limit | None
    simple: Outlook
    """The figures of the rule and limit that each split chose in that way. `limit` is chosen on all."""
    hard: str = ""
    """The name of the hardest kind of success."""


class Spread(BaseModel, frozen=True):
    """How much the success rate of these episodes would vary from one evaluation to the next."""

    variance: float
    """The variance of the rate, which allows for the correlation of related episodes."""
    within_task: float
    """The variance of one episode's outcome around its task's own rate."""
    rollouts: float
    """The mean number of episodes of a task."""


class Question(BaseModel, frozen=True):
    """What question.json stores. The defaults stand for an evaluation that was stored without one."""

    format_version: int = 1
    purpose: Purpose = "collection"
    conclusion: Masked = ""
    """One line on what the job was taken to be, and why."""
    kind: Kind | None = None
    source: Masked = "SOURCE"
    options: list[Masked] = []
    """The arguments with which `doomcut calibrate` reads the source as `evaluate` did."""
    settings: dict[str, float | str] = {}
    """The gate's settings that the user has chosen, such as `success_at`."""
    yields: Yields | None = None
    spread: Spread | None = None
    training: TrainingForecast | None = None
    trainer: str = ""
    """What wrote the logs, if that is known: verl, TRL, verifiers or proxy."""

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        return read_versioned(path, cls, "question") if path.exists() else cls()
