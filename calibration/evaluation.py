"""The figures that `doomcut evaluate` stores: each rule's recall and saving in each split."""

import math
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy.special import stdtrit

from .files import read_versioned, write_json
from .types import Cost, Method, Promise

TARGETS = (0.90, 0.92, 0.95, 0.97)
CURVE = (0.50, 0.70, 0.75, 0.80, 0.85, 0.88, *TARGETS, 0.98, 0.99)
"""The further targets trace each rule's curve, on which rules are compared at equal recall. A count moves in
whole steps, so only a low target finds its step below 0.90."""

NO_SCORER = ""
"""The scorer's name in the results of the simple rules and the oracle."""

RULES = {
    "expected": "doomcut, default",
    "certified": "doomcut, high confidence",
    "paper": "Ruan et al.",
    "single_gate": "Ruan et al., one turn",
    "uniform": "Ruan et al., even budgets",
}
SIMPLE_STOPS = {
    "token_cap": "token cap",
    "turn_cap": "turn cap",
    "repeated_action": "repeat limit",
    "error_count": "error limit",
}
LABELS = RULES | SIMPLE_STOPS | {"oracle": "oracle"}
"""What people read. The stored files use the keys."""


class Result(BaseModel):
    """One scorer, rule and target. Each list has a value for each split whose test part held a success."""

    scorer: str
    rule: str
    target: float
    recall: list[float] = []
    saved: list[float] = []
    """The share of the tokens that aborts avoid, less the `overhead`."""
    overhead: list[float] = []
    """The scorer's own compute, as a share of the policy's. Only a judge has any."""
    saved_as_published: list[float] = []
    """The same aborts, by the more generous count of Ruan et al."""
    limit: int | None = None
    """For a simple rule: the count at which to stop, set on all the episodes."""
    limit_recall: list[float] = []
    limit_saved: list[float] = []
    """The figures of that one limit. `recall` and `saved` are of the limit that each split set for itself."""


class Auc(BaseModel, frozen=True):
    """A scorer's AUC after one turn, over all test parts. It is None without a failure and a success."""

    scorer: str
    round: int
    alive: float
    """The share of the episodes that went on after that turn."""
    pooled: float | None
    within_task: float | None


class Band(BaseModel, frozen=True):
    """One kind of success, such as those of hard tasks."""

    name: str
    successes: int
    recall: dict[str, float | None]
    """Each rule's recall, with the default scorer and at the first of the `TARGETS`."""


class Evaluation(BaseModel, frozen=True):
    """What `doomcut evaluate` found, as evaluation.json stores it."""

    format_version: int = 2
    episodes: int
    successes: int
    units: int
    splits: int
    shares: tuple[float, float, float]
    """The shares of the fit, calibration and test parts."""
    promise: Promise
    cost: Cost
    delta: float
    default_scorer: str
    results: list[Result]
    aucs: list[Auc]
    bands: list[Band]
    method: Method = "expected"
    audit_probability: float | None = None
    """This and `method` describe the job that the answer is for."""
    sample_size: int = 1
    unit: Literal["tokens", "characters"] = "tokens"
    notes: list[str] = []
    """What was understood of the logs."""
    published: list[Result] = []
    """The published method as its authors run it, with its own scorer and splits. It needs activations."""

    def result(self, scorer: str, rule: str, target: float) -> Result:
        return next(each for each in self.curve(scorer, rule) if each.target == target)

    def curve(self, scorer: str, rule: str) -> list[Result]:
        """List a rule's results at every target."""
        return [each for each in self.results + self.published if each.scorer == scorer and each.rule == rule]

    def margin(self, values: np.ndarray) -> np.ndarray:
        """Give half the width of a 95% interval for the mean of `[..., splits]` figures over the splits.

        The splits share their episodes, for which Nadeau and Bengio's corrected t interval allows.
        """
        count = values.shape[-1]
        if count < 2:
            return np.full(values.shape[:-1], math.inf)
        test_share = self.shares[2]
        correction = math.sqrt(1 / count + test_share / (1 - test_share))
        return stdtrit(count - 1, 0.975) * values.std(axis=-1, ddof=1) * correction

    def of_limit(self, result: Result) -> Result:
        """Return a simple rule's result with the figures of its `limit`, or else with no limit to name."""
        if result.limit is None or not result.limit_saved:
            return result.model_copy(update={"limit": None})
        return result.model_copy(update={"recall": result.limit_recall, "saved": result.limit_saved})

    def saved_at(self, scorer: str, rule: str, recall: float) -> float:
        """Read the saving off the rule's mean curve, so that it gains nothing by missing its targets."""
        points = [
            (float(np.mean(each.recall)), float(np.mean(each.saved))) for each in self.curve(scorer, rule)
        ]
        points.append((1.0, 0.0))
        steps = sorted({kept for kept, _ in points})
        saved = [max(saving for kept, saving in points if kept >= least) for least in steps]
        return float(np.interp(recall, steps, saved))

    def figures(self, result: Result) -> dict[str, Any]:
        """Give a result's means and standard deviations over the splits, as a row of `summary`."""
        margin = float(self.margin(np.array(result.saved)))
        saved = float(np.mean(result.saved))
        least = -1.0 if any(result.overhead) else 0.0  # Only a judge can cost more than it saves.
        return {
            "scorer": result.scorer,
            "rule": result.rule,
            "target": result.target,
            "recall": np.mean(result.recall),
            "recall_sd": np.std(result.recall),
            "under_target": np.mean(np.array(result.recall) < result.target),
            "saved": saved,
            "saved_sd": np.std(result.saved),
            "overhead": np.mean(result.overhead or 0),
            "saved_at_target": self.saved_at(result.scorer, result.rule, result.target),
            "saved_low": max(least, saved - margin),
            "saved_high": min(1.0, saved + margin),
            "saved_as_published": np.mean(result.saved_as_published or math.nan),
            "limit": result.limit,
            "limit_recall": np.mean(result.limit_recall or math.nan),
            "limit_saved": np.mean(result.limit_saved or math.nan),
        }

    def summary(self) -> pd.DataFrame:
        """Give the `figures` of each scorer, rule and target."""
        rows = [self.figures(result) for result in self.results + self.published]
        return pd.DataFrame(rows).astype({"limit": "Int64"})

    def save(self, path: str | PathLike[str]) -> None:
        write_json(Path(path), self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        return read_versioned(Path(path), cls, "evaluation")
