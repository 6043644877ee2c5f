"""What `doomcut evaluate` does: from a run or a score table to a folder of results."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from rich.progress import track

from ...calibration.evaluation import Evaluation
from ...calibration.files import write_atomically
from ...calibration.splits import Split
from ...calibration.trials import Scored, evaluate
from ..console import messages

if TYPE_CHECKING:
    from ...rollout import Config
    from ...rollout.storage.labelled import Labelled

FOLDER = "evaluation"
"""Where `doomcut run` keeps its own."""
FILE = "evaluation.json"


def evaluate_run(data: "Labelled", config: "Config", splits: int) -> Evaluation:
    """The scorer `default` is whichever one the config would use in each split."""
    from .comparison import prepared, score_split

    data, settings = prepared(data, config), config.calibration

    def score(split: Split) -> Scored:
        scoring, overheads = score_split(data, split, config), {}
        tables = {"default": scoring.tables[scoring.chosen], **scoring.tables}
        if data.auditor_tokens is not None:
            overheads = {name: data.auditor_tokens for name in tables if tables[name] is tables["auditor"]}
        return Scored(tables, {f"layer {layer}": table for layer, table in scoring.layers.items()}, overheads)

    found = evaluate(
        data.table,
        splits,
        settings.promise,
        cost=settings.cost,
        delta=settings.delta,
        test_share=settings.test_share,
        calibrate_share=settings.calibrate_share,
        seed=config.seed,
        score=score,
        counters={"turn_cap": data.turns, "repeated_action": data.repeats, "error_count": data.errors},
        track=show_progress,
    )
    return found.model_copy(
        update={"method": settings.method, "audit_probability": config.gate.audit_probability}
    )


def show_progress(splits: range) -> Iterable[int]:
    return track(splits, "Evaluating", console=messages, disable=not messages.is_terminal)


def check_folder(out: Path) -> None:
    if out.exists() and not (out / FILE).exists() and (out.is_file() or any(out.iterdir())):
        raise ValueError(f"{out} is not empty, and holds no evaluation to replace; choose another --out")


def write_evaluation(evaluation: Evaluation, out: Path) -> dict[str, Path]:
    """Returns the plots, by name."""
    from ..report.plots import draw_plots  # matplotlib is slow to import

    out.mkdir(parents=True, exist_ok=True)
    evaluation.save(out / FILE)
    bands = [{"band": band.name, "successes": band.successes, **band.recall} for band in evaluation.bands]
    tables = {
        "results": evaluation.summary(),
        "auc": pd.DataFrame(auc.model_dump() for auc in evaluation.aucs),
        "difficulty": pd.DataFrame(bands),
    }
    for name, table in tables.items():
        write_atomically(out / f"{name}.csv", table.to_csv(index=False, float_format="%.4f").encode())
    plots = draw_plots(evaluation)
    for name, image in plots.items():
        write_atomically(out / f"{name}.png", image)
    return {name: out / f"{name}.png" for name in plots}
