"""Defines `Answer`, which the terminal and the report lead with, and makes the lines to paste."""

import shlex
from dataclasses import dataclass, field

from ....calibration.evaluation import Evaluation
from ..findings import Sheet
from .question import Question

_STOPS = {
    "token_cap": ("generated_tokens", "generated_tokens"),
    "turn_cap": ("turns", "turns"),
    "characters": ("messages", "counts(messages).characters"),
    "error_count": ("messages", "counts(messages).errors"),
    "repeated_action": ("messages", "counts(messages).repeats"),
}
"""For each simple rule: the argument of the function to paste, and the count that it compares."""


@dataclass(frozen=True)
class Lines:
    """Something to paste."""

    purpose: str
    language: str
    text: str


@dataclass(frozen=True)
class Answer:
    headline: str
    reasons: list[str] = field(default_factory=list)
    sheet: Sheet | None = None
    """The figures behind the headline, beside the simplest alternatives."""
    lines: list[Lines] = field(default_factory=list)
    uses_gate: bool = False
    """Whether the answer is to use doomcut."""


def call(function: str, *arguments: str, **settings: float | str) -> str:
    """Write a call in Python. Every value is quoted by `repr`."""
    written = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in settings.items())]
    return f"{function}({', '.join(written)})"


def frozen_gate_lines(
    evaluation: Evaluation, question: Question, target: float, audits: float
) -> list[Lines]:
    """Give the command that makes the cascade which was evaluated, and the line that opens it."""
    command = ["doomcut", "calibrate", question.source, *question.options]
    command += ["--recall", f"{target:g}", "--promise", evaluation.promise, "--out", "cascade.json"]
    purpose = "Make the gate"
    if evaluation.promise == "pool":
        purpose += ", for more episodes of these same tasks only (for other tasks, use `--promise new_tasks`)"
    lines = [Lines(purpose, "sh", shlex.join(command))]
    if question.kind == "run":  # Its scorer may read hidden states, which only the collector has.
        use = f"--cascade cascade.json gate.audit_probability={audits:g}"
        return [*lines, Lines("Add this to your `doomcut collect` command", "sh", use)]
    where = "Open it in your loop"
    if question.kind == "table":
        where += ", and pass each score to `session.check`"
    gate = call("doomcut.Gate.load", "cascade.json", audit_probability=audits)
    return [*lines, Lines(where, "python", f"import doomcut\ngate = {gate}")]


def limit_lines(evaluation: Evaluation, rule: str, count: int) -> Lines:
    if rule == "token_cap" and evaluation.unit == "characters":
        rule = "characters"
    argument, counted = _STOPS[rule]
    text = f"def should_stop({argument}):\n    return {counted} >= {count}"
    if argument == "messages":
        text = f"from doomcut.rollout.gating.counts import counts\n{text}"
    return Lines("Ask this before each new turn", "python", text)
