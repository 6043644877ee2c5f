"""Writes the folder of an evaluation: its figures, tables, plots and sample episodes."""

from pathlib import Path

import pandas as pd

from ...calibration.evaluation import Evaluation
from ...calibration.files import write_atomically, write_json
from ...envs.masking import mask_secrets
from ..console import printable
from .answers import Question
from .stories import SAMPLES, Record, Stories, Verdict, tell

FOLDER = "evaluation"
"""The subfolder in which `doomcut run` keeps its evaluation."""
EVALUATION = "evaluation.json"
QUESTION = "question.json"
STORIES = "episodes.json"
VERDICTS = "episodes.csv"


def check_folder(out: Path) -> None:
    if out.exists() and not (out / EVALUATION).exists() and (out.is_file() or any(out.iterdir())):
        raise ValueError(f"{out} is not empty, and holds no evaluation to replace; choose another --out")


def write_evaluation(evaluation: Evaluation, question: Question, out: Path) -> dict[str, Path]:
    """Replace any evaluation in the folder, and return the paths of the plots, by name."""
    from . import plots  # matplotlib is slow to import.

    out.mkdir(parents=True, exist_ok=True)
    evaluation.save(out / EVALUATION)
    question.save(out / QUESTION)
    (out / STORIES).unlink(missing_ok=True)
    (out / VERDICTS).unlink(missing_ok=True)
    bands = [{"band": band.name, "successes": band.successes, **band.recall} for band in evaluation.bands]
    tables = {
        "results": evaluation.summary(),
        "auc": pd.DataFrame(auc.model_dump() for auc in evaluation.aucs),
        "difficulty": pd.DataFrame(bands),
    }
    for name, table in tables.items():
        write_atomically(out / f"{name}.csv", table.to_csv(index=False, float_format="%.4f").encode())
    images = plots.draw_plots(evaluation)
    for name, image in images.items():
        write_atomically(out / f"{name}.png", image)
    return {name: out / f"{name}.png" for name in images}


def write_episodes(records: list[Record], verdicts: list[Verdict], recall: float, out: Path) -> None:
    """Write every episode's verdict, and for the report, a few stopped failures and every lost success."""
    rows = []
    stopped = []
    lost = []
    for record, verdict in zip(records, verdicts, strict=True):
        outcome = record.example.outcome
        row = {
            "episode": record.name,
            "task": _cell(outcome.task),
            "source": _cell(record.origin),
            "reward": outcome.reward,
            "success": outcome.success,
            "turns": outcome.turns,
            "tokens": outcome.tokens,
            "stopped_after": verdict.flag_turn,
            "saved": sum(record.example.tokens[verdict.flag_turn :]) if verdict.flag_turn else 0,
        }
        rows.append(row)
        if verdict.flag_turn and outcome.success:
            lost.append((record, verdict))
        elif verdict.flag_turn:
            stopped.append((record, verdict))
    table = pd.DataFrame(rows).astype({"stopped_after": "Int64"})
    write_atomically(out / VERDICTS, table.to_csv(index=False).encode())
    stories = Stories(
        stopped=[tell(record, verdict) for record, verdict in stopped[:: 1 + len(stopped) // SAMPLES]],
        lost=[tell(record, verdict) for record, verdict in lost],
        note=(
            f"Each episode was replayed once at a recall target of {recall:g}, with a scorer and a threshold "
            "made from other episodes. `doomcut show`, with the same source and options, prints any of them."
        ),
    )
    write_json(out / STORIES, stories.model_dump())


def _cell(text: str) -> str:
    """Hide a cell's secrets, and quote it if it begins like a formula, which a spreadsheet would run."""
    text = mask_secrets(text)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + printable(text)
    return printable(text)
