"""Measures what a training batch costs to collect, with aborts and without."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from doomcut.rollout.trainers import TrainingCollector, make_batch

from .check import without_refits
from .rl.job import GROUP, Overrides, config_of
from .sheets import Sheet, print_sheet


class Cost(NamedTuple):
    episodes: float
    seconds: float
    passes: float
    tokens: float


def passes(collector: TrainingCollector) -> float:
    """Returns the engine's count of forward passes, which can be read only in its own process."""
    if collector.config.runtime != "local":
        return np.nan
    worker: Any = collector.pool.workers[0]
    return getattr(worker.target.engine, "passes", np.nan)


def collect(collector: TrainingCollector, tasks: list[str], visit: int, refill: Sequence[str] = ()) -> Cost:
    collector.next_visit = visit  # so that every arm gets the same prompts
    passes_before = passes(collector)
    started = time.perf_counter()
    batch = make_batch(collector.collect(tasks, GROUP, refill))
    return Cost(
        episodes=len(batch),
        seconds=time.perf_counter() - started,
        passes=passes(collector) - passes_before,
        tokens=batch.loss_mask.sum(),
    )


def main(
    policy: Annotated[Path, typer.Argument(help="What `python -m benchmarks.small_policy` made.")],
    overrides: Overrides = None,
    steps: int = 20,
    warm_up: int = 6000,
) -> None:
    """Collect batches of one and of four times the slots, on fixed weights, after `warm_up` episodes."""
    overrides = overrides or []
    rng = random.Random(0)
    costs: dict[tuple[int, str], list[Cost]] = defaultdict(list)
    with (
        TrainingCollector(config_of(policy, *overrides, "gate.mode=off")) as plain,
        TrainingCollector(config_of(policy, *overrides, "training.choose_tasks=false")) as gated,
    ):
        tasks = list(gated.config.env.task_names())
        slots = gated.config.workers.count * gated.config.workers.slots
        for _ in range(warm_up // (4 * slots)):
            gated.collect(rng.choices(tasks, k=4 * slots // GROUP), GROUP)
        gated.gate = without_refits(gated.gate)
        for factor in [1, 4] * steps:
            groups = max(1, factor * slots // GROUP)
            chosen = rng.choices(tasks, k=groups)
            spare = rng.choices(tasks, k=groups)
            visit = gated.next_visit
            costs[factor, "no aborts"].append(collect(plain, chosen, visit))
            costs[factor, "aborts"].append(collect(gated, chosen, visit))
            if factor == 1:
                costs[factor, "aborts, refilled"].append(collect(gated, chosen, visit, refill=spare))
            else:
                gated.audits_first = False
                costs[factor, "aborts, audits not first"].append(collect(gated, chosen, visit))
                gated.audits_first = True

    rows = []
    for (factor, name), own in costs.items():
        mean = Cost(*np.mean(own, axis=0))
        without = Cost(*np.mean(costs[factor, "no aborts"], axis=0))
        ratios = np.divide(mean, without)[1:] * without.episodes / mean.episodes
        row = [f"{factor} x {slots}, {name}", f"{mean.episodes:.0f}", f"{mean.seconds:.2f}"]
        rows.append(row + [f"{ratio:.2f}" for ratio in ratios])
    header = ["Batch", "Episodes", "Seconds", "Time", "Passes", "Tokens"]
    note = (
        "The last three are for each episode, as ratios to no aborts. Where a forward pass costs the same "
        "however full it is, time goes with the passes. They are counted only with runtime=local."
    )
    print_sheet(Sheet("Collecting a batch", header, rows, note))
