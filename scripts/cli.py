"""The `doomcut` command. Imports are inside the commands, so that `--help` is quick."""

import inspect
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..rollout.runtime.process import collect_garbage_seldom
from .commands import analysis
from .commands.doctor import doctor
from .commands.serve import serve
from .console import messages, results, show_logs
from .signals import stop_on_signals

if TYPE_CHECKING:
    from .commands.pipeline import Outcome

MISTAKES = (ValueError, OSError, RuntimeError, ModuleNotFoundError)
"""These errors are shown in one line, without a traceback."""
FULL_INSTALL_ONLY = (
    "huggingface_hub",
    "omegaconf",
    "platformdirs",
    "psutil",
    "ray",
    "requests",
    "safetensors",
    "torch",
    "transformers",
    "urllib3",
    "wandb",
    "yaml",
)
"""doomcut-light lacks these modules."""

app = typer.Typer(
    help=(
        "Save compute in RL on LLM agents by aborting episodes that look doomed, while keeping a chosen "
        "share of those that would have succeeded (the recall). To see whether it would help your job, "
        "start with `doomcut evaluate` on your logs."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
prepare = typer.Typer(help="Prepare an environment's data.", no_args_is_help=True)
app.add_typer(prepare, name="prepare")

ConfigName = Annotated[str, typer.Argument(help="A YAML file, or a shipped config such as `quickstart`.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        help="Settings that override the config, as `key=value`, such as `episodes=100`.", show_default=False
    ),
]
Out = Annotated[Path, typer.Option(help="A new folder for the run.")]
Resume = Annotated[bool, typer.Option("--resume", help="Finish the interrupted run in the folder `--out`.")]


@app.command()
def run(config: ConfigName, out: Out, overrides: Overrides = None, resume: Resume = False) -> None:
    """Do everything for one config: collect episodes, calibrate on them, and collect again with aborts.

    The first collection has `calibration.episodes` episodes and no aborts. From it, doomcut makes a cascade:
    a scorer that predicts failure, with a threshold that keeps `calibration.recall` of would-be successes.
    The second collection has `episodes` episodes, and aborts those that look doomed. The folder gets both,
    `cascade.json` and `report.html`. Try `doomcut run quickstart --out runs/quickstart`.
    """
    from ..rollout import load_config
    from .commands import pipeline

    _close(pipeline.run(load_config(config, overrides or ()), out, resume), out)


@app.command()
def collect(
    config: ConfigName,
    out: Out,
    overrides: Overrides = None,
    cascade: Annotated[
        Path | None,
        typer.Option(help="A file from `calibrate` or `run`, which says when to abort an episode."),
    ] = None,
    resume: Resume = False,
) -> None:
    """Run a config's model in its environment, and store the episodes.

    Without `--cascade`, every episode runs to its end, and the policy's hidden states are stored too, for
    `evaluate` and `calibrate`. With it, episodes that look doomed are flagged and aborted, except for a
    random few (audits), which run on to measure what aborts cost. Add `gate.mode=shadow` to flag them
    and abort none.
    """
    from ..rollout import load_config
    from .commands import pipeline

    _close(pipeline.collect(load_config(config, overrides or ()), out, cascade, resume), out)


for command in (
    analysis.calibrate,
    analysis.evaluate,
    analysis.show,
    analysis.report,
    analysis.certify,
    analysis.plan,
    serve,
    doctor,
):
    app.command()(command)


@app.command()
def check(config: ConfigName, overrides: Overrides = None) -> None:
    """Test a config's environment for a few turns, without a model, and explain what is wrong with it.

    A line that starts with "problem" must be fixed, and makes it exit with 1. "advice" is optional.
    """
    from ..envs import check_suite
    from ..rollout import load_config

    settings = load_config(config, ["model.name=unused", *(overrides or ())])
    findings = check_suite(settings.env, needs_actions=settings.sampling.constrain == "actions")
    for finding in findings:
        label, style = ("problem", "red") if finding.fatal else ("advice", "yellow")
        results.print(f"{label}: {finding.message}", style=style, soft_wrap=True)
    if any(finding.fatal for finding in findings):
        raise typer.Exit(1)
    results.print("The environment is ready to run.")


@prepare.command()
def webshop(
    source: Annotated[
        Path | None, typer.Argument(help="A folder with the original files; by default they are downloaded.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder; by default one in `DOOMCUT_CACHE`.")] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Use all 1.18 million products, and not the small set of 1,000.")
    ] = False,
) -> None:
    """Build the product catalogue and search index that the WebShop environment needs."""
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


for info in (*app.registered_commands, *prepare.registered_commands):
    # Typer would keep a docstring's line breaks, which are for wider lines than a terminal's.
    paragraphs = (inspect.getdoc(info.callback) or "").split("\n\n")
    info.help = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def _close(outcome: "Outcome", out: Path) -> None:
    from .commands.tables import print_answer, print_cascade, print_collection, print_comparison

    if outcome.comparison:
        print_comparison(outcome.comparison)
        print_cascade(outcome.comparison.cascade, out / "cascade.json")
    print_collection(outcome.summary, outcome.mode)
    if outcome.comparison and outcome.comparison.cascade.note:
        results.print(f"\n{outcome.comparison.cascade.note}", style="yellow", soft_wrap=True)
    if outcome.answer:
        print_answer(outcome.answer)
    results.print(f"\nFiles: {out}", soft_wrap=True)
    if outcome.answer:
        results.print(f"Report: {out / 'report.html'}", soft_wrap=True)
    if outcome.wandb_location:
        results.print(f"W&B: {outcome.wandb_location}", soft_wrap=True)


def _explain(error: Exception) -> str:
    """Returns the error's message, or how to get the full install if that would prevent the error."""
    # A config or an extra may have raised its own error in place of the import's.
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            module = cause.name.partition(".")[0]
            if module in FULL_INSTALL_ONLY:
                return (
                    f"{module} is not installed. This command needs the full install: run "
                    "`pip uninstall doomcut-light`, and then `pip install .` in doomcut's checkout"
                )
        cause = cause.__cause__ or cause.__context__
    return str(error)


def main() -> None:
    if sys.argv[1:2] == ["bench"]:
        sys.exit("error: the benchmarks now run in doomcut's checkout, as `python -m benchmarks NAME`")
    collect_garbage_seldom()
    show_logs()
    sys.path.append(os.getcwd())  # a config may name a module that lies beside it
    stop_on_signals()
    try:
        app()
    except MISTAKES as error:
        if os.environ.get("DOOMCUT_DEBUG"):
            raise
        from ..envs.masking import mask_secrets  # An error may quote a log.

        messages.print(f"error: {mask_secrets(_explain(error))}", style="red", soft_wrap=True)
        sys.exit(1)
