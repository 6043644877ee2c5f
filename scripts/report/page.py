"""The report: one HTML file that needs nothing else."""

import base64
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from ...calibration.evaluation import Evaluation
from ...calibration.files import read_versioned, write_atomically
from ...rollout import load_config
from ...rollout.storage.labelled import read_labelled
from ...rollout.storage.runs import read_manifest
from ..commands import evaluating
from ..console import printable
from . import findings
from .advice import Advice, advise
from .scorecard import FOOTNOTE, Scorecard
from .spending import Spending, read_spending
from .stories import Stories

log = logging.getLogger(__name__)

_MARK = b'<meta name="generator" content="doomcut">'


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
    advice = Advice(None, "This run cannot say whether aborts would pay.", [f"{reason}."])
    return Subject(folder.resolve().name, advice, None, read_spending(folder))


def check_report(out: Path) -> None:
    if out.exists() and not (out.is_file() and _MARK in out.read_bytes()):
        raise ValueError(f"{out} exists and is not a doomcut report; choose another --out")


def write_report(card: Scorecard | None, out: Path, subjects: Sequence[Subject] = ()) -> None:
    check_report(out)
    source = resources.files("doomcut.scripts.report").joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    evidence = [subject.evaluation and _evidence(subject.evaluation) for subject in subjects]
    stories = [each.stories or (each.spending and each.spending.stories()) for each in subjects]
    sections = list(zip(subjects, evidence, stories, strict=True))
    page = printable(template.render(card=card, footnote=FOOTNOTE, subjects=sections))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page.encode(errors="replace"))


def _evidence(evaluation: Evaluation) -> dict[str, Any]:
    from .plots import draw_plots  # matplotlib is slow to import

    default = evaluation.default_scorer
    others = [
        name for name in dict.fromkeys(r.scorer for r in evaluation.results) if name not in (default, "")
    ]
    return {
        "basis": findings.basis(evaluation),
        "plots": {name: base64.b64encode(image).decode() for name, image in draw_plots(evaluation).items()},
        "results": findings.results_sheet(evaluation, [default, ""], "Every rule, with the default scorer"),
        "others": findings.results_sheet(evaluation, others, "Every other scorer"),
        "counts": findings.counts_sheet(evaluation),
        "auc": findings.auc_sheet(evaluation),
        "difficulty": findings.difficulty_sheet(evaluation),
    }
