"""The biased estimators against ours, and what a batch costs to collect."""

import random
import time
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
import typer

from doomcut.rollout.trainers import TrainingCollector, make_batch

from .rl.comparison import report, train_all
from .rl.job import GROUP, config_of
from .rl.run import Run
from .rl.store import Store
from .sheets import Sheet, print_sheet

ARMS = {
    "no aborts": "gate.mode=off",
    "unbiased": "training.estimator=unbiased",
    "drop": "training.estimator=drop",
    "zero": "training.estimator=zero",
}
SETUP = "env.depths=[2]", "limits.turns=10"
ALIKE = "training.baseline=group", "training.stopping=one_coin", "training.skip_below=0"
"""So that the arms differ in their bias alone."""

Policy = Annotated[Path, typer.Argument(help="What `python -m benchmarks.small_policy` made.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings as key=value.")]


def learning(
    policy: Policy,
    out: Annotated[Path, typer.Option(help="A folder; its runs of this code and these settings are reused.")],
    overrides: Overrides = None,
    seeds: int = 3,
    goals: Annotated[int, typer.Option(help="The tasks to train and validate on.")] = 12,
    steps: int = 120,
    episodes: Annotated[int, typer.Option(help="In a step.")] = 64,
    rate: float = 2e-4,
) -> None:
    """Reward against generated tokens and against time, for the same steps of each estimator."""
    base = Run(policy=str(policy), goals=goals, steps=steps, episodes=episodes, rate=rate, prompts=32)
    runs = {
        arm: base.model_copy(update={"settings": (*SETUP, *ALIKE, *(overrides or ()), setting)})
        for arm, setting in ARMS.items()
    }
    with Store(out / "runs", jobs=1) as store:
        report([train_all(store, runs, seeds, jobs=1)], out, ["unbiased"])


def step_time(policy: Policy, overrides: Overrides = None, steps: int = 20, warm_up: int = 6000) -> None:
    """Collect batches of one and of four times the slots, on fixed weights, after `warm_up` episodes."""
    spent: dict[tuple[int, str], list[list[float]]] = {}
    with (
        TrainingCollector(config_of(policy, *(overrides or ()), "gate.mode=off")) as whole,
        TrainingCollector(config_of(policy, *(overrides or ()))) as gated,
    ):
        tasks, rng = list(gated.config.env.task_names()), random.Random(0)
        slots = gated.config.workers.count * gated.config.workers.slots
        for _ in range(warm_up // (4 * slots)):
            gated.collect(rng.choices(tasks, k=4 * slots // GROUP), GROUP)
        gated.gate.state.next_fit = 2**62
        for factor in [1, 4] * steps:
            chosen, spare = (rng.choices(tasks, k=max(1, factor * slots // GROUP)) for _ in range(2))
            visit, extra = gated.next_visit, "aborts, refilled" if factor == 1 else "aborts, audits not first"
            for name, collector in (("no aborts", whole), ("aborts", gated), (extra, gated)):
                collector.next_visit, collector.audits_first = visit, "not first" not in name
                before = time.perf_counter(), _passes(collector)
                batch = make_batch(collector.collect(chosen, GROUP, spare if "refilled" in name else ()))
                costs = np.subtract((time.perf_counter(), _passes(collector)), before)
                spent.setdefault((factor, name), []).append([len(batch), *costs, batch.loss_mask.sum()])
    rows = []
    for (factor, name), figures in spent.items():
        (episodes, *costs), (planned, *plain) = (
            np.mean(each, 0) for each in (figures, spent[factor, "no aborts"])
        )
        shares = (f"{share:.2f}" for share in np.divide(costs, plain) * planned / episodes)
        rows.append([f"{factor} x {slots}, {name}", f"{episodes:.0f}", f"{costs[0]:.2f}", *shares])
    note = (
        "The last three are for each episode, as ratios to no aborts. Where a forward pass costs the same "
        "however full it is, time goes with the passes. They are counted only with runtime=local."
    )
    print_sheet(
        Sheet("Collecting a batch", ["Batch", "Episodes", "Seconds", "Time", "Passes", "Tokens"], rows, note)
    )


def _passes(collector: TrainingCollector) -> float:
    worker = getattr(cast(Any, collector.pool.workers[0]), "target", None)
    return getattr(worker and worker.engine, "passes", np.nan)
