"""## Output files

- `results.csv`: a row for each scorer, rule and target. The scorer `default` is the one that doomcut would
  use.
    - `recall` and `saved` are means, with `recall_sd`, `saved_sd`, and the interval `saved_low` to
      `saved_high`.
    - `under_target` is the share of splits that missed the target.
    - `limit` is a simple rule's limit, set on all episodes.
    - `overhead` is a judge model's compute, already deducted from `saved`.
    - `saved_as_published` is the saving as Ruan et al. count it.
- `auc.csv`: how well each scorer tells failures from successes after each of the first ten turns, across
  tasks (`pooled`) and `within_task`, with the share of episodes still running (`alive`).
- `difficulty.csv`: recall at a target of 0.90, by task difficulty and by episode length.
- `episodes.csv`, for logs: the turn after which each episode would be aborted, at a target of 0.90. A name
  that a spreadsheet would run as a formula gets a leading `'`.
- `saving.png`, `auc.png`, `report.html`, and `episodes.json` with the report's excerpts.
- `evaluation.json`: every split's figures. `doomcut.calibration.evaluation.Evaluation.load` reads it, and
  `doomcut.calibration.trials.evaluate(table)` returns the same for a table of scores.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from rich.progress import track

from ...calibration.evaluation import Evaluation, Result
from ...calibration.files import write_atomically
from ...calibration.published import evaluate_published
from ...calibration.splits import Split
from ...calibration.trials import Scored, evaluate
from ..console import messages

if TYPE_CHECKING:
    from ...rollout import Config
    from ...rollout.storage.labelled import Labelled
    from .training_judge import Recipe

FOLDER = "evaluation"
"""Where `doomcut run` keeps its own."""
FILE, STORIES = "evaluation.json", "episodes.json"


def evaluate_run(
    data: "Labelled", config: "Config", splits: int, judge: "Recipe | None" = None
) -> Evaluation:
    """The scorer `default` is whichever one the config would use in each split."""
    from ...rollout.gating.fitting import fit_scoring
    from .comparison import judge_split, prepared, samples_of, score_split

    if data.mark_too_high:
        raise ValueError(data.about_the_mark())
    data, settings = prepared(data, config), config.calibration

    def score(split: Split) -> Scored:
        scoring, overheads = score_split(data, split, config), {}
        tables = {"default": scoring.tables[scoring.chosen], **scoring.tables}
        if data.auditor_tokens is not None:
            overheads = {name: data.auditor_tokens for name in tables if tables[name] is tables["auditor"]}
        if judge:
            judged = judge_split(data, split, judge, config.seed)
            tables["judge"] = fit_scoring(judged, split.fit, "auditor", config.seed).tables["auditor"]
            overheads["judge"] = np.asarray(judged.auditor_tokens)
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
        counters=data.counters(),
        track=show_progress,
        samples=samples_of(data, config),
    )
    return found.model_copy(
        update={"method": settings.method, "audit_probability": config.gate.audit_probability}
    )


def as_published(folder: Path, data: "Labelled", splits: int, seed: int) -> list[Result]:
    """The published method whole: its scorer, at the best probe's layer, with last rounds scored too."""
    from ...probes.fitting import fit_all, fit_stack
    from ...rollout.gating.dataset import dataset_of
    from ...rollout.storage.labelled import examples_in

    if not data.rounds.activations:
        return []
    by_layer = fit_all(data.rounds, seed)[1]
    examples = examples_in(folder, data)
    # An empty turn at the end makes a decision of the last real one.
    longer = dataset_of([e._replace(tokens=[*e.tokens, 0], prefilled=[*e.prefilled, 0]) for e in examples])
    stack = fit_stack(longer.rounds, min(by_layer, key=lambda layer: by_layer[layer].loss), seed)
    scores = longer.scored(stack.out_of_fold).scores[:, :-1]
    return evaluate_published(replace(data.table, scores=scores), splits, seed)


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
    for name in (STORIES, "episodes.csv"):  # of an earlier evaluation
        (out / name).unlink(missing_ok=True)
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
