"""The `doomcut` command. Imports are inside the commands, so that `--help` is quick."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..rollout.runtime.process import collect_garbage_seldom
from .commands import analysis
from .commands.bench import bench
from .commands.doctor import doctor
from .commands.serve import serve
from .commands.show import show
from .console import messages, results, show_logs
from .signals import stop_on_signals

if TYPE_CHECKING:
    from .commands.pipeline import Outcome

MISTAKES = (ValueError, OSError, RuntimeError, ModuleNotFoundError)
"""These get one line, and no traceback."""

app = typer.Typer(
    help="Collect rollouts for RL on LLM agents, and abort the doomed ones at a promised recall.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
prepare = typer.Typer(help="Make an environment's data ready.", no_args_is_help=True)
app.add_typer(prepare, name="prepare")
app.add_typer(bench, name="bench")

ConfigName = Annotated[str, typer.Argument(help="A YAML file, or a shipped config such as `quickstart`.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings as key=value.", show_default=False)]
Out = Annotated[Path, typer.Option(help="A new folder for the run.")]
Resume = Annotated[bool, typer.Option("--resume", help="Finish the interrupted run in that folder.")]


@app.command()
def run(config: ConfigName, out: Out, overrides: Overrides = None, resume: Resume = False) -> None:
    """Collect, fit probes, calibrate a cascade, and collect again with aborts."""
    from ..rollout import load_config
    from .commands import pipeline

    _close(pipeline.run(load_config(config, overrides or ()), out, resume), out)


@app.command()
def collect(
    config: ConfigName,
    out: Out,
    overrides: Overrides = None,
    cascade: Annotated[Path | None, typer.Option(help="Abort the episodes that this cascade flags.")] = None,
    resume: Resume = False,
) -> None:
    """Collect episodes: with aborts under a cascade, or else with activations to calibrate one from."""
    from ..rollout import load_config
    from .commands import pipeline

    _close(pipeline.collect(load_config(config, overrides or ()), out, cascade, resume), out)


for command in (
    analysis.calibrate,
    analysis.evaluate,
    show,
    analysis.report,
    analysis.certify,
    analysis.plan,
    serve,
    doctor,
):
    app.command()(command)


@app.command()
def check(config: ConfigName, overrides: Overrides = None) -> None:
    """Play a few steps of a config's environment without a model, and explain what is wrong with it."""
    from ..envs import check_suite
    from ..rollout import load_config

    settings = load_config(config, ["model.name=unused", *(overrides or ())])
    findings = check_suite(settings.env, needs_actions=settings.sampling.constrain == "actions")
    for finding in findings:
        label, style = ("problem", "red") if finding.fatal else ("advice", "yellow")
        results.print(f"{label}: {finding.message}", style=style, soft_wrap=True)
    if any(finding.fatal for finding in findings):
        raise typer.Exit(1)
    results.print("The environment is ready to play.")


@prepare.command()
def webshop(
    source: Annotated[
        Path | None, typer.Argument(help="A folder with the original files; by default they are downloaded.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder; by default one in DOOMCUT_CACHE.")] = None,
    full: Annotated[bool, typer.Option("--full", help="All 1.18M products, and not the 1,000.")] = False,
) -> None:
    """Write WebShop's memory-mapped catalogue and search index."""
    from ..envs.webshop import catalogue

    made = catalogue.prepare(source, out, full)
    goals = f"{made.goal_count('synthetic'):,} synthetic and {made.goal_count('human'):,} human goals"
    results.print(f"Wrote {made.folder}: {len(made):,} products, {goals}.", soft_wrap=True)
    if out:
        results.print(f"To use it, set env.data_dir={made.folder}", soft_wrap=True)


@prepare.command()
def tasks(
    config: ConfigName,
    out: Annotated[Path, typer.Option(help="The Parquet file to write.")],
    overrides: Overrides = None,
) -> None:
    """Write a config's tasks as a data set for verl or TRL."""
    import pandas as pd

    from ..rollout import load_config

    if out.exists():
        raise ValueError(f"{out} exists; choose another --out")
    env = load_config(config, ["model.name=unused", *(overrides or ())]).env
    rows = [
        {
            "task": task,
            "prompt": [
                {"role": "user", "content": task}
            ],  # trainers want one; the environment gives the real one
            "data_source": env.type,
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": index},
        }
        for index, task in enumerate(env.task_names())
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_parquet(out)
    results.print(f"Wrote {out}: {len(rows):,} tasks.", soft_wrap=True)


def _close(outcome: "Outcome", out: Path) -> None:
    from .commands.tables import print_advice, print_collection, print_comparison

    if outcome.comparison:
        print_comparison(outcome.comparison)
    print_collection(outcome.summary, outcome.mode)
    if outcome.comparison and outcome.comparison.cascade.note:
        results.print(f"\n{outcome.comparison.cascade.note}", style="yellow", soft_wrap=True)
    if outcome.advice:
        print_advice(outcome.advice)
    results.print(f"\nFiles: {out}", soft_wrap=True)
    if outcome.advice:
        results.print(f"Report: {out / 'report.html'}", soft_wrap=True)
    if outcome.wandb_location:
        results.print(f"W&B: {outcome.wandb_location}", soft_wrap=True)


def main() -> None:
    collect_garbage_seldom()
    show_logs()
    sys.path.append(os.getcwd())  # a config may name a module that lies beside it
    stop_on_signals()
    try:
        app()
    except MISTAKES as error:
        if os.environ.get("DOOMCUT_DEBUG"):
            raise
        messages.print(f"error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
