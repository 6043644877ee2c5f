"""The report: one HTML file that needs nothing else."""

import base64
import html
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from ...calibration.evaluation import SIMPLE_STOPS, TARGETS, Evaluation
from ...calibration.files import read_versioned, write_atomically
from ...rollout import load_config
from ...rollout.storage.labelled import read_labelled
from ...rollout.storage.runs import read_manifest
from ..commands import evaluating
from ..console import printable
from . import findings
from .advice import Advice, advise
from .scorecard import FOOTNOTE, TERMS, Scorecard
from .spending import Spending, read_spending
from .stories import Stories

log = logging.getLogger(__name__)

_MARK = b'<meta name="generator" content="doomcut">'
_OPTION = re.compile(r"(?<![\w-])--[a-z-]{1,20}(?: \w{1,20}(?=[).,]))?")


@dataclass(frozen=True)
class Subject:
    """A run, or the folder of an evaluation."""

    name: str
    advice: Advice
    evaluation: Evaluation | None = None
    spending: Spending | None = None
    stories: Stories | None = None


def read_subject(folder: Path) -> Subject:
    """A run without aborts that has no evaluation is given one now."""
    name = folder.resolve().name
    if (folder / evaluating.FILE).exists():
        evaluation = Evaluation.load(folder / evaluating.FILE)
        told = folder / evaluating.STORIES
        stories = read_versioned(told, Stories, "file of episodes") if told.exists() else None
        return Subject(name, advise(evaluation), evaluation, stories=stories)
    manifest, stored = read_manifest(folder), folder / evaluating.FOLDER / evaluating.FILE
    if stored.exists():
        evaluation = Evaluation.load(stored)
    else:
        try:
            data, config = read_labelled(folder), load_config(manifest.config)
            log.info("Evaluating %s over %d splits", folder, config.calibration.splits)
            evaluation = evaluating.evaluate_run(data, config, config.calibration.splits)
        except ValueError as error:
            return undecided(folder, error)
    evaluation = evaluation.model_copy(update={"method": manifest.config["calibration"]["method"]})
    advice = advise(evaluation, manifest.config["gate"]["audit_probability"])
    return Subject(name, advice, evaluation, read_spending(folder))


def undecided(folder: Path, reason: ValueError) -> Subject:
    why = f"It could not be evaluated: {str(reason).removesuffix('.')}."
    advice = Advice(None, "This run cannot say whether aborts would pay.", [why])
    return Subject(folder.resolve().name, advice, None, read_spending(folder))


def check_report(out: Path) -> None:
    if out.exists() and not (out.is_file() and _MARK in out.read_bytes()):
        raise ValueError(f"{out} exists and is not a doomcut report; choose another --out")


def write_report(card: Scorecard | None, out: Path, subjects: Sequence[Subject] = ()) -> None:
    check_report(out)
    source = resources.files("doomcut.scripts.report").joinpath("page.html").read_text(encoding="utf-8")
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    jinja.filters["escape_with_code"] = _escape_with_code
    template = jinja.from_string(source)
    evidence = [subject.evaluation and _evidence(subject.evaluation) for subject in subjects]
    stories = [each.stories or (each.spending and each.spending.stories()) for each in subjects]
    sections = list(zip(subjects, evidence, stories, strict=True))
    page = printable(template.render(card=card, footnote=FOOTNOTE, card_terms=TERMS, subjects=sections))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page.encode(errors="replace"))


def _escape_with_code(text: str) -> str:
    """Commands and options become code. No line breaks inside an option."""
    text = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))
    return _OPTION.sub(r'<code class="option">\g<0></code>', text)


def _evidence(evaluation: Evaluation) -> dict[str, Any]:
    from . import plots  # matplotlib is slow to import

    def drawn(panels: list[plots.Panel]) -> list[tuple[plots.Panel, str]]:
        images = (plots.png(plots.figure_of([panel]), dpi=170) for panel in panels)
        return [
            (panel, base64.b64encode(image).decode()) for panel, image in zip(panels, images, strict=True)
        ]

    default = evaluation.default_scorer
    others = [
        name for name in dict.fromkeys(r.scorer for r in evaluation.results) if name not in (default, "")
    ]
    rules = dict.fromkeys([evaluation.method, "paper", *SIMPLE_STOPS])
    results = partial(findings.results_sheet, evaluation)
    return {
        "basis": findings.basis(evaluation),
        "saving": drawn(plots.saving_panels(evaluation)),
        "results": results([default, ""], f"Every rule, at a recall target of {TARGETS[0]:.2f}"),
        "folded": [
            results([default, ""], "Every rule, at higher recall targets", TARGETS[1:]),
            results(others, "Every rule, with each of the other scorers", TARGETS),
            findings.counts_sheet(evaluation),
        ],
        "aucs": drawn(plots.auc_panels(evaluation)) if evaluation.aucs else [],
        "auc": findings.auc_sheet(evaluation),
        "difficulty": findings.difficulty_sheet(
            evaluation, [rule for rule in rules if rule in evaluation.bands[0].recall]
        ),
    }
