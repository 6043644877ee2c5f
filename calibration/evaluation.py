"""`doomcut evaluate` measures what each rule for aborting episodes would save, and at what recall: the share
of would-be successes that are kept. It reads logs, a run without aborts, or a table of scores.
[Commands](commands.md) lists its options.

It splits the episodes at random, many times. Each time, it fits the [scorer](scorers.md) (the model that
predicts failure), [calibrates](calibration.md) every rule, and replays the held-out quarter. The recall
targets are 0.90, 0.92, 0.95 and 0.97, with eight more from 0.50 to 0.99 for the plots.

## The rules compared

Their names in the output files are in parentheses.

- **doomcut, default** (`expected`) meets the target on average.
- **doomcut, high confidence** (`certified`) meets it with probability 1 - `delta`.
- **Ruan et al.** (`paper`) is the method of "Doomed from the Start". Its two baselines abort at one turn only
  (`single_gate`), or ask the same recall of every turn (`uniform`).
- **Simple rules** start no new turn once a count reaches a limit, which is calibrated to the same target.
  They count tokens (`token_cap`), turns (`turn_cap`), repeated actions (`repeated_action`) or errors
  (`error_count`). A table of scores allows only the two caps.
- **The oracle** (`oracle`) is an upper bound. It stops every failure after its first turn.

Rules overshoot a target by different amounts, so compare them by `saved_at_target`. That is a rule's mean
saving, interpolated to a recall of exactly the target. Below the lowest recall that a rule reached, its
saving is taken as constant.

## Spreads and intervals

± is the standard deviation over the splits. The splits share their episodes, so more splits do not make up
for few episodes. The 95% intervals allow for that, by Nadeau and Bengio's corrected t interval, which is
wider than needed when over half is held out. They are for the mean saving: one calibration may save more or
less.
"""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, Self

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
    """Each list has a value for each split whose test part held a success."""

    scorer: str
    """Empty for a rule that reads no score."""
    rule: str
    target: float
    recall: list[float] = []
    saved: list[float] = []
    """Less the `overhead`."""
    overhead: list[float] = []
    """The scorer's own compute, as a share of the policy's. Only a judge has any."""
    saved_as_published: list[float] = []
    """The same aborts, by the more generous count of Ruan et al."""
    limit: int | None = None
    """For a simple rule: the count at which to stop, set on all the episodes."""


class Auc(BaseModel, frozen=True):
    """Over the test parts of all splits; None without a failure and a success to compare."""

    scorer: str
    round: int
    alive: float
    """The share of the episodes that went on after that turn."""
    pooled: float | None
    within_task: float | None


class Band(BaseModel, frozen=True):
    name: str
    successes: int
    recall: dict[str, float | None]
    """By rule, with the default scorer and at the first of the `TARGETS`."""


class Evaluation(BaseModel, frozen=True):
    format_version: int = 2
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
    sample_size: int = 1
    unit: Literal["tokens", "characters"] = "tokens"
    notes: list[str] = []
    """What was understood of the logs."""
    published: list[Result] = []
    """The published method as its authors run it, with its own scorer and splits. It needs activations."""

    def result(self, scorer: str, rule: str, target: float) -> Result:
        return next(r for r in self.results if (r.scorer, r.rule, r.target) == (scorer, rule, target))

    def interval(self, values: Sequence[float] | np.ndarray) -> tuple[float, float]:
        """95%, for the mean of a figure over the splits. These share their episodes, for which Nadeau and
        Bengio's correction allows."""
        mean, count, test = float(np.mean(values)), len(values), self.shares[2]
        if count < 2:
            return -math.inf, math.inf
        margin = stdtrit(count - 1, 0.975) * np.std(values, ddof=1) * math.sqrt(1 / count + test / (1 - test))
        return mean - float(margin), mean + float(margin)

    def saved_at(self, scorer: str, rule: str, recall: float) -> float:
        """Read off the rule's mean curve, so that it neither gains nor loses by missing its targets."""
        curve = [r for r in (*self.results, *self.published) if (r.scorer, r.rule) == (scorer, rule)]
        points = [*((np.mean(each.recall), np.mean(each.saved)) for each in curve), (1.0, 0.0)]
        steps = sorted({kept for kept, _ in points})
        saved = [max(saving for kept, saving in points if kept >= least) for least in steps]
        return float(np.interp(recall, steps, saved))

    def summary(self) -> pd.DataFrame:
        """A row for each scorer, rule and target, with means and standard deviations over the splits."""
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
                "overhead": np.mean(result.overhead or 0),
                "saved_at_target": self.saved_at(result.scorer, result.rule, result.target),
                "saved_low": max(-1.0 if any(result.overhead) else 0.0, self.interval(result.saved)[0]),
                "saved_high": min(1.0, self.interval(result.saved)[1]),
                "saved_as_published": np.mean(result.saved_as_published or math.nan),
                "limit": result.limit,
            }
            for result in [*self.results, *self.published]
        )
        return rows.astype({"limit": "Int64"})

    def save(self, path: str | PathLike[str]) -> None:
        write_json(Path(path), self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        return read_versioned(Path(path), cls, "evaluation")
