"""The `doomcut` command. Imports are inside the commands, so that `--help` is quick."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .console import messages, results, show_logs

if TYPE_CHECKING:
    from .pipeline import Outcome

app = typer.Typer(
    help="Collect rollouts for RL on LLM agents, and abort the doomed ones at a promised recall.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
prepare = typer.Typer(help="Make an environment's data ready.", no_args_is_help=True)
app.add_typer(prepare, name="prepare")

ConfigName = Annotated[str, typer.Argument(help="A YAML file, or a shipped config such as `quickstart`.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings as key=value.", show_default=False)]
Out = Annotated[Path, typer.Option(help="A new folder for the run.")]
Resume = Annotated[bool, typer.Option("--resume", help="Finish the interrupted run in that folder.")]


@app.command()
def run(config: ConfigName, out: Out, overrides: Overrides = None, resume: Resume = False) -> None:
    """Collect, fit probes, calibrate a cascade, and collect again with aborts."""
    from ..rollout import load_config
    from . import pipeline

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
    from . import pipeline

    _close(pipeline.collect(load_config(config, overrides or ()), out, cascade, resume), out)


@app.command()
def calibrate(
    source: Annotated[Path, typer.Argument(help="A run collected without aborts, or a table of scores.")],
    out: Annotated[Path, typer.Option(help="The cascade file to write.")],
    recall: Annotated[float | None, typer.Option(help="The share of successes to keep.")] = None,
    method: Annotated[str | None, typer.Option(help="`expected` or `paper`.")] = None,
    promise: Annotated[str | None, typer.Option(help="`new_tasks` or `pool`.")] = None,
    scorer: Annotated[
        str | None, typer.Option(help="For a run: `probe`, `behaviour`, `both` or `auto`.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Of the split.")] = None,
) -> None:
    """Make a cascade. Defaults are the run's own settings; for a table, 0.9, `expected` and `new_tasks`."""
    from .. import calibration

    if out.exists():
        try:
            calibration.Cascade.load(out)
        except (ValueError, OSError):
            raise ValueError(f"{out} exists and is not a cascade; choose another --out") from None
    chosen = {"recall": recall, "method": method, "promise": promise, "seed": seed, "scorer": scorer}
    given: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    if source.is_dir():
        from ..rollout import load_config
        from .comparison import compare
        from .labelled import read_labelled
        from .tables import print_comparison

        data, keys = read_labelled(source), {"seed": "seed", "scorer": "probes.scorer"}
        overrides = [f"{keys.get(name, f'calibration.{name}')}={value}" for name, value in given.items()]
        comparison = compare(data, load_config(data.manifest.config, overrides))
        print_comparison(comparison)
        cascade = comparison.cascade
    elif scorer:
        raise ValueError("--scorer applies to a run; a table brings its own scores")
    else:
        table = calibration.read_scores(source)
        cascade = calibration.calibrate(table, **given)
        result = cascade.replay(table)
        results.print(
            f"On the {result.episodes} episodes that it was made from ({result.successes} successes), "
            f"not held out: recall {result.recall:.3f}, {result.saved_fraction:.1%} of the tokens saved.",
            soft_wrap=True,
        )
    verb = "Replaced" if out.exists() else "Wrote"
    cascade.save(out)
    if cascade.note:
        results.print(cascade.note, style="yellow", soft_wrap=True)
    results.print(
        f"{verb} {out}: {cascade.method}, recall {cascade.recall:g}, {cascade.promise}.", soft_wrap=True
    )


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Folders written by `run` or `collect`.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Set runs side by side: success, execution tax, cost per success and savings."""
    from .report import write_report
    from .scorecard import scorecard
    from .tables import print_scorecard

    card = scorecard(runs)
    write_report(card, out)
    print_scorecard(card)
    results.print(f"Wrote {out}", soft_wrap=True)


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


def _close(outcome: "Outcome", out: Path) -> None:
    from .tables import print_collection, print_comparison

    if outcome.comparison:
        print_comparison(outcome.comparison)
    print_collection(outcome.summary, outcome.mode)
    if outcome.comparison and outcome.comparison.cascade.note:
        results.print(f"\n{outcome.comparison.cascade.note}", style="yellow", soft_wrap=True)
    results.print(f"\nFiles: {out}", soft_wrap=True)
    if outcome.wandb_location:
        results.print(f"W&B: {outcome.wandb_location}", soft_wrap=True)


def main() -> None:
    show_logs()
    sys.path.append(os.getcwd())  # a config may name a module that lies beside it
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except (ValueError, OSError, RuntimeError, ModuleNotFoundError) as error:
        if os.environ.get("DOOMCUT_DEBUG"):
            raise
        messages.print(f"error: {error}", style="red", soft_wrap=True)
        sys.exit(1)
