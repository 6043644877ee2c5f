"""Writes the report: one HTML file that needs nothing else."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from ...calibration.evaluation import NO_SCORER, SIMPLE_STOPS, TARGETS, Evaluation
from ...calibration.files import write_atomically
from ...envs.masking import mask_secrets
from ..console import printable
from . import findings
from .answers import Answer, Question
from .answers.collection import curve_sheet
from .scorecard import FOOTNOTE, TERMS, Scorecard
from .stories import Stories
from .words import other_questions

_MARK = b'<meta name="generator" content="doomcut">'
_OPTION = re.compile(r"(?<![\w-])--[a-z-]{1,20}(?: \w{1,20}(?=[).,]))?")


@dataclass(frozen=True)
class Subject:
    """A run, or the folder of an evaluation."""

    name: str
    answer: Answer
    evaluation: Evaluation | None = None
    question: Question = field(default_factory=Question)
    spending: findings.Sheet | None = None
    """For a run, this says where its tokens went."""
    stories: Stories | None = None


def check_report(out: Path) -> None:
    if out.exists() and not (out.is_file() and _MARK in out.read_bytes()):
        raise ValueError(f"{out} exists and is not a doomcut report; choose another --out")


def write_report(card: Scorecard | None, out: Path, subjects: Sequence[Subject] = ()) -> None:
    check_report(out)
    source = resources.files("doomcut.scripts.report").joinpath("page.html").read_text(encoding="utf-8")
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    jinja.filters["escape_with_code"] = _escape_with_code
    jinja.filters["mask_secrets"] = mask_secrets
    page = jinja.from_string(source).render(
        subjects=subjects, evidence_of=_evidence, card=card, footnote=FOOTNOTE, card_terms=TERMS
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, printable(page).encode(errors="replace"))


def _escape_with_code(text: str) -> str:
    """Commands and options become code. No line breaks inside an option."""
    text = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))
    return _OPTION.sub(r'<code class="option">\g<0></code>', text)


def _evidence(evaluation: Evaluation, question: Question) -> dict[str, Any]:
    """Make the plots and tables that follow the answer."""
    from . import plots  # matplotlib is slow to import.

    def drawn(panels: list[plots.Panel]) -> list[tuple[plots.Panel, str]]:
        return [
            (each, base64.b64encode(plots.png(plots.figure_of([each]), dpi=170)).decode()) for each in panels
        ]

    main = [evaluation.default_scorer, NO_SCORER]
    others = [each.scorer for each in evaluation.results if each.scorer not in main]
    rules = dict.fromkeys([evaluation.method, "paper", *SIMPLE_STOPS])
    return {
        "basis": findings.basis(evaluation),
        "others": other_questions(question.purpose),
        "curve": curve_sheet(evaluation, question.yields) if question.yields else None,
        "saving": drawn(plots.saving_panels(evaluation)),
        "results": findings.results_sheet(evaluation, main),
        "folded": [
            findings.results_sheet(evaluation, main, "Every rule, at higher recall targets", TARGETS[1:]),
            findings.results_sheet(evaluation, others, "Every rule, with each of the other scorers", TARGETS),
            findings.counts_sheet(evaluation),
        ],
        "aucs": drawn(plots.auc_panels(evaluation)) if evaluation.aucs else [],
        "auc": findings.auc_sheet(evaluation),
        "difficulty": findings.difficulty_sheet(
            evaluation, [rule for rule in rules if rule in evaluation.bands[0].recall]
        ),
    }
