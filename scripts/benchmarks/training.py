"""GRPO on the small policy with no aborts, with ours, and with the two biased estimators."""

import json
import random
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

from ...calibration.files import write_atomically, write_json
from ...rollout import Config, load_config
from ...rollout.runtime.cluster import connected
from ...rollout.trainers import Batch, TrainingCollector, grpo_advantages, make_batch
from ..commands.tables import print_sheet
from ..console import results
from ..report.findings import Sheet
from ..report.plots import png

ARMS = {
    "no aborts": "gate.mode=off",
    "unbiased": "training.estimator=unbiased",
    "drop": "training.estimator=drop",
    "zero": "training.estimator=zero",
}
SETUP = "env.depths=[2]", "limits.turns=10"
GROUP, MICRO_BATCH, TOKENS, SMOOTHING = 8, 4, 100, 10
VALIDATIONS = 32
"""Episodes of each goal, with as many prompts."""
app = typer.Typer(add_completion=False)

Policy = Annotated[Path, typer.Argument(help="What `python -m doomcut.scripts.small_policy` made.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings as key=value.")]


@dataclass(frozen=True)
class Point:
    """After a step. Tokens and seconds are totals, without validation."""

    tokens: float
    saved_tokens: float
    """As the audits estimate them."""
    seconds: float
    learning_seconds: float
    """The part of them in backward passes."""
    reward: float
    """Of the step's batch, corrected for aborts."""


def learn(model: Any, optimizer: torch.optim.Optimizer, batch: Batch, advantages: np.ndarray) -> None:
    useful = [row for row in np.argsort(batch.lengths) if advantages[row].any()]
    for start in range(0, len(useful), MICRO_BATCH):
        rows = useful[start : start + MICRO_BATCH]
        part = rows, slice(batch.lengths[rows].max())
        ids, mask = torch.tensor(batch.token_ids[part]), torch.tensor(batch.loss_mask[part])
        states = model.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state[mask[:, 1:]]
        surprise = torch.nn.functional.cross_entropy(model.lm_head(states), ids[mask], reduction="none")
        (surprise @ torch.tensor(advantages[part])[mask].float() / (len(batch) * TOKENS)).backward()
    optimizer.step()
    optimizer.zero_grad()


def train(config: Config, goals: int, steps: int, episodes: int, rate: float) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention makes many, which slow a backward pass on a CPU
    model, rng = AutoModelForCausalLM.from_pretrained(config.model.name), random.Random(config.seed)
    optimizer, tasks = torch.optim.Adam(model.parameters(), rate, fused=True), _tasks(config, goals)
    points = []
    with TrainingCollector(config) as collector:

        def validated() -> float:
            return float(np.nanmean(make_batch(collector.validate(tasks * VALIDATIONS, 1)).rewards))

        first, started, learning_seconds = validated(), time.perf_counter(), 0.0
        for step in range(steps + config.training.max_staleness):
            collector.submit(rng.choices(tasks, k=episodes // GROUP), GROUP)
            if step < config.training.max_staleness:
                continue
            batch, collected = make_batch(collector.take()), time.perf_counter()
            learn(model, optimizer, batch, grpo_advantages(batch, config.training.estimator))
            learning_seconds += time.perf_counter() - collected
            collector.update_weights(model)
            metrics, reward = collector.metrics(), float(np.nanmean(batch.estimated_rewards))
            tokens, saved = (
                metrics[f"total/{key}"] or 0 for key in ("tokens_generated", "saved_tokens_estimated")
            )
            points.append(Point(tokens, saved, time.perf_counter() - started, learning_seconds, reward))
        return {
            "first": first,
            "final": validated(),
            "points": list(map(asdict, points)),
        } | collector.metrics()


@app.command()
def learning(
    policy: Policy,
    out: Annotated[Path, typer.Option(help="A folder; the runs that it holds are not repeated.")],
    overrides: Overrides = None,
    seeds: int = 3,
    goals: Annotated[
        int, typer.Option(help="The tasks to train and validate on, the same for each seed.")
    ] = 12,
    steps: int = 120,
    episodes: Annotated[int, typer.Option(help="In a step.")] = 64,
    rate: float = 2e-4,
) -> None:
    """Reward against generated tokens and against time."""
    out.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[dict[str, Any]]] = {arm: [] for arm in ARMS}
    with connected(None):
        for seed in range(seeds):
            for arm, setting in ARMS.items():
                if not (path := out / f"{arm}-{seed}.json").exists():
                    config = _config(policy, f"seed={seed}", *SETUP, *(overrides or ()), setting)
                    write_json(path, train(config, goals, steps, episodes, rate))
                runs[arm].append(json.loads(path.read_bytes()))
                results.print(
                    f"Seed {seed}, {arm}: {runs[arm][-1]['first']:.3f} to {runs[arm][-1]['final']:.3f}"
                )
    write_atomically(out / "training.png", png(_plot(runs)))
    print_sheet(_sheet(runs))


@app.command()
def step_time(policy: Policy, overrides: Overrides = None, steps: int = 20, warm_up: int = 6000) -> None:
    """Collect batches of one and of four times the slots, on fixed weights, after `warm_up` episodes."""
    spent: dict[tuple[int, str], list[tuple[float, int]]] = {}
    with (
        TrainingCollector(_config(policy, *(overrides or ()), "gate.mode=off")) as whole,
        TrainingCollector(_config(policy, *(overrides or ()))) as gated,
    ):
        tasks, rng = list(gated.config.env.task_names()), random.Random(0)
        slots = gated.config.workers.count * gated.config.workers.slots
        for _ in range(warm_up // (4 * slots)):
            gated.collect(rng.choices(tasks, k=4 * slots // GROUP), GROUP)
        gated.gate.state.next_fit, whole.next_visit = 2**62, gated.next_visit
        for factor in [1, 4] * steps:
            chosen = rng.choices(tasks, k=factor * slots // GROUP)
            for name, collector in (("no aborts", whole), ("aborts", gated)):
                started, batch = time.perf_counter(), make_batch(collector.collect(chosen, GROUP))
                seconds = time.perf_counter() - started
                spent.setdefault((factor, name), []).append((seconds, batch.loss_mask.sum()))
    rows = []
    for factor in (1, 4):
        before, after = (np.mean(spent[factor, name], axis=0) for name in ("no aborts", "aborts"))
        saved = (f"{share:.1%}" for share in 1 - after / before)
        rows.append([f"{factor} x {slots}", f"{before[0]:.2f} s", f"{after[0]:.2f} s", *saved])
    header = ["Batch", "No aborts", "Aborts", "Time saved", "Tokens saved"]
    print_sheet(Sheet("Collecting a batch", header, rows))


def _config(policy: Path, *overrides: str) -> Config:
    return load_config("small-policy", [f"model.name={json.dumps(str(policy))}", *overrides])


def _tasks(config: Config, count: int) -> list[str]:
    names = list(config.env.task_names())
    return random.Random(0).sample(names, min(count, len(names)))


def _series(runs: list[dict[str, Any]], key: str) -> np.ndarray:
    """`[seeds, steps]`."""
    return np.array([[point[key] for point in run["points"]] for run in runs])


def _curves(runs: list[dict[str, Any]], key: str) -> np.ndarray:
    """The series as running means."""
    values = _series(runs, key)
    span = min(SMOOTHING, len(values[0]))
    return np.array([np.convolve(row, np.ones(span) / span, "valid") for row in values])


def _plot(runs: dict[str, list[dict[str, Any]]]) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    for axes, key in zip(figure.subplots(1, 2, sharey=True), ("tokens", "seconds"), strict=True):
        for arm, colour in zip(runs, ("#555555", "#0072b2", "#e69f00", "#d55e00"), strict=True):
            spent, rewards = _curves(runs[arm], key).mean(axis=0), _curves(runs[arm], "reward")
            axes.plot(spent, rewards.mean(axis=0), color=colour, label=arm)
            axes.fill_between(spent, rewards.min(axis=0), rewards.max(axis=0), color=colour, alpha=0.12, lw=0)
        axes.set(xlabel="Generated tokens" if key == "tokens" else "Seconds")
    figure.axes[0].set_ylabel(f"Reward, mean of {SMOOTHING} steps")
    figure.axes[0].legend(frameon=False)
    return figure


def _sheet(runs: dict[str, list[dict[str, Any]]]) -> Sheet:
    def totals(arm: str, key: str) -> np.ndarray:
        return _series(runs[arm], key).mean(axis=0)

    rows = []
    for arm, seeds in runs.items():
        first, finals = np.mean([run["first"] for run in seeds]), [run["final"] for run in seeds]
        recall = np.mean([run["total/recall_estimated"] or np.nan for run in seeds])
        tokens, saved = totals(arm, "tokens"), totals(arm, "saved_tokens")
        thirds = [np.array_split(np.diff(each, prepend=0), 3) for each in (saved, saved + tokens)]
        seconds, learning = totals(arm, "seconds")[-1], totals(arm, "learning_seconds")[-1]
        rows.append(
            [
                arm,
                f"{first:.3f}",
                f"{np.mean(finals):.3f} ({' '.join(f'{final:.2f}' for final in finals)})",
                f"{1 - tokens[-1] / totals('no aborts', 'tokens')[-1]:.1%}",
                " ".join(
                    f"{part.sum() / max(1, whole.sum()):.0%}" for part, whole in zip(*thirds, strict=True)
                ),
                f"{seconds - learning:.0f} + {learning:.0f}",
                f"{recall:.3f}",
            ]
        )
    header = ["Arm", "First", "Final (seeds)", "Fewer tokens", "Saved, by thirds", "Seconds", "Recall"]
    note = (
        "Rewards are from ungated episodes. Seconds are of collecting and of learning. "
        "The thirds and the recall are each arm's own estimates."
    )
    return Sheet("After the same number of steps", header, rows, note)


if __name__ == "__main__":
    app()
