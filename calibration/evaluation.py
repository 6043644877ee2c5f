"""What an evaluation found: every rule's recall and saving in every split, and their summaries."""

from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from .files import read_versioned, write_json
from .types import Cost, Method, Promise

TARGETS = (0.90, 0.92, 0.95, 0.97)
CURVE = (0.80, 0.85, *TARGETS, 0.98, 0.99)
"""The further targets trace each rule's curve, on which rules are compared at equal recall."""

RULES = {
    "expected": "expected",
    "certified": "certified",
    "paper": "paper",
    "single_gate": "best single gate",
    "uniform": "uniform budgets",
}
SIMPLE_STOPS = {"turn_cap": "turn cap", "repeated_action": "repeated action", "error_count": "error count"}
LABELS = RULES | SIMPLE_STOPS | {"oracle": "oracle"}


class Result(BaseModel):
    """Each list has a value for each split whose test part held a success."""

    scorer: str
    """Empty for a rule that reads no score."""
    rule: str
    target: float
    recall: list[float] = []
    saved: list[float] = []
    """Less the `overhead`."""
    overhead: list[float] = []
    """The scorer's own compute, as a share of the policy's. Only an auditor has any."""


class Auc(BaseModel, frozen=True):
    """Over the test parts of all splits; None without a failure and a success to compare."""

    scorer: str
    round: int
    alive: float
    """The share of the episodes that went on after the round."""
    pooled: float | None
    within_task: float | None


class Band(BaseModel, frozen=True):
    name: str
    successes: int
    recall: dict[str, float | None]
    """By rule, with the default scorer and at the first of the `TARGETS`."""


class Evaluation(BaseModel, frozen=True):
    format_version: int = 1
    episodes: int
    successes: int
    units: int
    splits: int
    shares: tuple[float, float, float]
    """Of the fit, calibration and test parts."""
    promise: Promise
    cost: Cost
    delta: float
    default_scorer: str
    results: list[Result]
    aucs: list[Auc]
    bands: list[Band]
    method: Method = "expected"
    audit_probability: float | None = None
    """These two are those of the job that the advice is for."""

    def result(self, scorer: str, rule: str, target: float) -> Result:
        return next(r for r in self.results if (r.scorer, r.rule, r.target) == (scorer, rule, target))

    def summary(self) -> pd.DataFrame:
        """A row for each scorer, rule and target, with means and standard deviations over the splits.

        `saved_at_target` is read off the rule's curve where its mean recall is exactly the target, so that
        no rule gains by falling short of it, or loses by coarse steps or a margin.
        """
        rows = pd.DataFrame(
            {
                "scorer": result.scorer,
                "rule": result.rule,
                "target": result.target,
                "recall": np.mean(result.recall),
                "recall_sd": np.std(result.recall),
                "under_target": np.mean(np.array(result.recall) < result.target),
                "saved": np.mean(result.saved),
                "saved_sd": np.std(result.saved),
                "overhead": np.mean(result.overhead),
            }
            for result in self.results
        )
        for _, curve in rows.groupby(["scorer", "rule"]):
            points = [*zip(curve["recall"], curve["saved"], strict=True), (1.0, 0.0)]
            recall = sorted({kept for kept, _ in points})
            saved = [max(saving for kept, saving in points if kept >= least) for least in recall]
            rows.loc[curve.index, "saved_at_target"] = np.interp(curve["target"], recall, saved)
        return rows

    def save(self, path: str | PathLike[str]) -> None:
        write_json(Path(path), self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        return read_versioned(Path(path), cls, "evaluation")
