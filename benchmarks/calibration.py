"""Simulated score tables: do the promises hold, and how long does calibration take?"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.table import Table
from threadpoolctl import threadpool_limits

from doomcut.calibration import calibrate, read_scores
from doomcut.calibration.splits import split_episodes
from doomcut.scripts.console import results

from .invented_scores import as_frame, simulated_table

RECALL, DELTA, ROLLOUTS = 0.9, 0.05, 8
app = typer.Typer(add_completion=False)


def promise_trials(
    trials: int, tasks: int, population: int = 40_000, with_expected: bool = True
) -> dict[str, np.ndarray]:
    """`[trials, 2]` by method: each cascade's recall and saving on a `population` of new tasks."""
    rng = np.random.default_rng(0)
    truth, found = simulated_table(rng, population), {}
    with threadpool_limits(1):
        for trial in range(trials):
            table = simulated_table(rng, tasks, ROLLOUTS)
            split = split_episodes(table.unit, "new_tasks", 0.5, 0, seed=trial)
            pooled = replace(split, sample_size=1)
            cascades = {
                "certified": calibrate(table, RECALL, "certified", delta=DELTA, split=split),
                "certified, rollouts pooled": calibrate(
                    table, RECALL, "certified", delta=DELTA, split=pooled
                ),
            }
            if with_expected:
                cascades["expected"] = calibrate(table, RECALL, "expected", split=split)
            for name, cascade in cascades.items():
                result = cascade.replay(truth)
                found.setdefault(name, []).append((result.recall, result.saved_fraction))
    return {name: np.array(rows) for name, rows in found.items()}


def allowed_misses(trials: int) -> float:
    """Delta, and three standard errors."""
    return DELTA + 3 * (DELTA * (1 - DELTA) / trials) ** 0.5


@app.command()
def promises(
    trials: Annotated[int, typer.Option(min=1)] = 2000, tasks: Annotated[int, typer.Option(min=2)] = 400
) -> None:
    table = Table("Method", "Under the target", "Mean recall", "Saved", box=box.SIMPLE_HEAD)
    for name, rows in promise_trials(trials, tasks).items():
        recall, saved = rows.T
        table.add_row(name, f"{np.mean(recall < RECALL):.2%}", f"{recall.mean():.4f}", f"{saved.mean():.1%}")
    results.print(f"SIMULATED: {trials} trials of {tasks} tasks with {ROLLOUTS} correlated rollouts each")
    results.print(table)
    results.print(f"At a delta of {DELTA}, up to {allowed_misses(trials):.2%} may be under the target.")


@app.command()
def speed(episodes: Annotated[int, typer.Option(min=100)] = 100_000) -> None:
    """Episodes of up to 20 rounds."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "scores.csv")
        as_frame(simulated_table(np.random.default_rng(0), episodes // 4, 4, rounds=20)).to_csv(path)
        started = time.perf_counter()
        table = read_scores(path)
    results.print(f"Reading {table.rounds.sum():,} rows of CSV: {time.perf_counter() - started:.1f} s")
    for method in ("expected", "certified", "paper"):
        started = time.perf_counter()
        calibrate(table, RECALL, method)
        results.print(f"{method} on {len(table):,} episodes: {time.perf_counter() - started:.1f} s")
