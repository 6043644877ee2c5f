"""Answers for a job that measures a success rate: is the gate better than running fewer episodes?

The gate estimates the rate from its audits, which adds variance. The tokens that it saves could also be saved
by running fewer tasks, or fewer rollouts of each, and those add variance too. The least error wins.
"""

import math
from dataclasses import dataclass

import numpy as np

from ....calibration.evaluation import Evaluation
from ....rollout.gating.settings import Settings
from ..findings import Sheet
from ..words import counted
from .answer import Answer, Lines, frozen_gate_lines
from .question import Outlook, Question, Spread

AUDITS = (0.1, 0.2, 0.3, 0.5)
LEAST_SAVING = 0.05
"""A gate that aborts nothing has the same error as no gate, so settings that save less are not compared."""
MOST_ERROR = 0.95
"""The gate is advised if its error is at most this share of the best alternative's."""


@dataclass(frozen=True)
class Errors:
    """Standard errors of the success rate, for three ways to spend the same tokens."""

    target: float
    audits: float
    spent: float
    """The tokens, as a share of those that it takes to run every episode to its end."""
    gate: float
    fewer_tasks: float
    fewer_rollouts: float
    """It is infinite where that would leave a task with less than one rollout."""

    @property
    def without_gate(self) -> float:
        return min(self.fewer_tasks, self.fewer_rollouts)

    @property
    def ratio(self) -> float:
        # Where no task's rollouts ever differ, fewer of them leave no error at all.
        return self.gate / self.without_gate if self.without_gate else 1 + self.gate


def errors_at(
    evaluation: Evaluation, spread: Spread, outlook: Outlook, target: float, audits: float
) -> Errors:
    spent = 1 - outlook.with_audits(audits).mean_saved
    flagged = float(np.mean(outlook.flagged))
    # A few held-out successes may all survive by luck, and the best of many targets would then be that one.
    lost = (1 - min(outlook.mean_recall, target)) * evaluation.successes / evaluation.episodes
    # The audits are a random sample of the flagged episodes, and estimate the share of successes among them.
    share = min(0.5, lost / flagged) if flagged else 0
    from_audits = flagged * share * (1 - share) * (1 / audits - 1) / evaluation.episodes
    from_rollouts = spread.within_task * (1 / spent - 1) / evaluation.episodes
    fixed = _variance_of_tasks(evaluation, spread)
    can_thin = spread.rollouts * spent > 1
    return Errors(
        target=target,
        audits=audits,
        spent=spent,
        gate=math.sqrt(spread.variance - fixed + from_audits),
        fewer_tasks=math.sqrt(spread.variance / spent - fixed),
        fewer_rollouts=math.sqrt(spread.variance - fixed + from_rollouts) if can_thin else math.inf,
    )


def _variance_of_tasks(evaluation: Evaluation, spread: Spread) -> float:
    """Give the part of the variance that is no error for a pool, whose rate is that of these very tasks."""
    if evaluation.promise != "pool" or spread.rollouts == 1:
        return 0
    return max(0, spread.variance - spread.within_task / evaluation.episodes)


def answer_success_rate(evaluation: Evaluation, question: Question) -> Answer:
    assert question.yields and question.spread
    spread = question.spread
    curve = question.yields.curve
    defaults = Settings()
    usual = errors_at(evaluation, spread, curve[defaults.recall], defaults.recall, defaults.audit_probability)
    tried = [
        errors_at(evaluation, spread, curve[target], target, each) for target in curve for each in AUDITS
    ]
    saving = [each for each in tried if each.spent <= 1 - LEAST_SAVING]
    best = min(saving, key=lambda each: each.ratio, default=usual)
    sheet = _sheet(evaluation, spread, usual, best)
    alternative = "fewer rollouts of each task" if best.fewer_rollouts < best.fewer_tasks else "fewer tasks"
    comparison = (
        f"At the best of {len(tried)} settings, the gate's error is {_points(best.gate)} points, against "
        f"{_points(best.without_gate)} from running {alternative} for the same {evaluation.unit}. With its "
        f"defaults, it is {_points(usual.gate)} against {_points(usual.without_gate)}."
    )
    if saving and best.ratio <= MOST_ERROR:
        lines = frozen_gate_lines(evaluation, question, best.target, best.audits)
        if question.kind != "run":
            read = 'print({key: value for key, value in gate.metrics().items() if "success/rate" in key})'
            lines.append(Lines("At the end, print the rate and its 95% interval", "python", read))
        reason = (
            "An aborted episode has no outcome, so you get the overall rate, and no result for each task."
        )
        headline = (
            f"Turn aborts on, at a recall target of {best.target:.2f} with {best.audits:.0%} audits: "
            f"{1 - best.ratio:.0%} less error than with {alternative}."
        )
        return Answer(headline, [comparison, reason], sheet, lines, uses_gate=True)
    reasons = [comparison if saving else f"At no setting does the gate save {LEAST_SAVING:.0%}."]
    if spread.rollouts >= 2 and usual.fewer_rollouts < usual.fewer_tasks:
        reasons.append(
            "A task's rollouts tend to agree, so cut the rollouts of each task first, down to one. After "
            "that, run fewer tasks, drawn at random."
        )
    else:
        reasons.append("Draw the tasks at random, and run each to its end.")
    return Answer(f"Leave aborts off. To spend less, run {alternative}.", reasons, sheet)


def _points(error: float) -> str:
    return f"{100 * error:.2f}" if math.isfinite(error) else "n/a"


def _sheet(evaluation: Evaluation, spread: Spread, usual: Errors, best: Errors) -> Sheet:
    fixed = _variance_of_tasks(evaluation, spread)
    plain = _points(math.sqrt(spread.variance - fixed))
    rows = [["no aborts", "100%", plain, plain, plain if spread.rollouts > 1 else "n/a"]]
    for errors, name in {best: "best", usual: "default"}.items():
        row = [f"{name}: {errors.target:.2f}, {errors.audits:.0%} audits", f"{errors.spent:.0%}"]
        rows.append(
            row + [_points(each) for each in (errors.gate, errors.fewer_tasks, errors.fewer_rollouts)]
        )
    note = (
        f"Each row gives three ways to spend the same share of the {counted(evaluation)}. The figures are "
        "estimated standard errors, in percentage points, of a success rate of "
        f"{evaluation.successes / evaluation.episodes:.1%} on "
        f"{'these tasks' if fixed else 'tasks like these'}. They allow for the correlation of a task's "
        "rollouts. The gate's setting is its recall target (the share of would-be successes that it keeps) "
        "and its audits (doomed episodes that run on, drawn at random)."
    )
    header = ["Setting", "Spent", "With the gate", "Fewer tasks", "Fewer rollouts"]
    return Sheet("The error of the success rate", header, rows, note)
