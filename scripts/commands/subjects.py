"""Reads an evaluation's folder or a run as the subject of a report."""

import logging
from pathlib import Path

from ...calibration.evaluation import Evaluation
from ...calibration.files import read_versioned
from ..report.answers import Answer, Question, answer
from ..report.files import EVALUATION, FOLDER, QUESTION, STORIES
from ..report.page import Subject
from ..report.stories import Stories
from .asking import Findings, Request, ask_source
from .options import as_argument
from .sources import Source, read_run

log = logging.getLogger(__name__)


def read_subject(folder: Path) -> Subject:
    """A run that has no evaluation is evaluated now."""
    if (folder / EVALUATION).exists():
        evaluation = Evaluation.load(folder / EVALUATION)
        question = Question.load(folder / QUESTION)
        stories = None
        if (folder / STORIES).exists():
            stories = read_versioned(folder / STORIES, Stories, "file of episodes")
        return Subject(
            folder.resolve().name, answer(evaluation, question), evaluation, question, stories=stories
        )

    # The light install lacks what reads a run.
    from ...rollout import load_config
    from ...rollout.storage.runs import read_manifest

    settings = read_manifest(folder).config
    if (folder / FOLDER / EVALUATION).exists():
        # Format version 1 does not record the job that the answer is for.
        job = {
            "method": settings["calibration"]["method"],
            "audit_probability": settings["gate"]["audit_probability"],
        }
        evaluation = Evaluation.load(folder / FOLDER / EVALUATION).model_copy(update=job)
        place = {"kind": "run", "source": as_argument(folder)}  # The run may have been moved.
        question = Question.load(folder / FOLDER / QUESTION).model_copy(update=place)
        return run_subject(folder, Findings(evaluation, question))
    try:
        config = load_config(settings)
        findings = ask_run(read_run(folder, config), folder, config.calibration.splits)
    except ValueError as error:
        return run_subject(folder, error)
    return run_subject(folder, findings)


def ask_run(source: Source, folder: Path, splits: int) -> Findings:
    log.info("Evaluating %s over %d splits, for the report", folder, splits)
    return ask_source(source, Request(kind="run", source=as_argument(folder), splits=splits))


def run_subject(folder: Path, findings: Findings | ValueError) -> Subject:
    """Describe a run for a report, given its evaluation or the reason why it has none."""
    from ..report.spending import read_spending

    name = folder.resolve().name
    spending, stories = read_spending(folder)
    if isinstance(findings, Findings):
        evaluation, question = findings
        return Subject(name, answer(evaluation, question), evaluation, question, spending, stories)
    reason = f"It could not be evaluated: {str(findings).removesuffix('.')}."
    no_answer = Answer("This run cannot say whether aborts would pay.", [reason])
    return Subject(name, no_answer, spending=spending, stories=stories)
