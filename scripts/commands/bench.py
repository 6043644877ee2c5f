"""`doomcut bench`. Imports are inside the commands, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from . import options

bench = typer.Typer(help="Repeat the measurements in the manual.", no_args_is_help=True)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings as key=value, over the config `small-policy`.", show_default=False),
]
Out = Annotated[Path, typer.Option(help="A folder. What it holds for the same inputs is not made again.")]
Policy = Annotated[
    Path | None, typer.Option(help="A model's folder; by default one is trained from nothing.")
]
Goals = Annotated[int, typer.Option(min=1, help="TextCraft goals, of depths 1 to 3.")]


@bench.command()
def logs(
    source: Annotated[Path, typer.Argument(help="A folder in which each file is a set of logs.")],
    out: Annotated[Path, typer.Option(help="The folder for table.md and results.csv.")],
    splits: Annotated[int, typer.Option(min=1, help="For each set and promise.")] = 20,
    promise: Annotated[str | None, typer.Option(help="`new_tasks` or `pool`; by default both.")] = None,
    seed: options.Seed = None,
    judge: options.Judge = None,
    judge_layers: options.JudgeLayers = None,
    judge_tokens: options.JudgeTokens = None,
    policy_billions: options.PolicyBillions = None,
) -> None:
    """Compare the default with each simple rule, the paper's rule and the oracle, on several sets of logs."""
    given = options.Options(**locals())
    from ..benchmarks.logs import compare_sets

    job = given.job()
    compare_sets(
        source, out, splits, [job.promise] if promise else ["new_tasks", "pool"], given.judge(), seed or 0
    )


@bench.command()
def variance(
    out: Out,
    overrides: Overrides = None,
    policy: Policy = None,
    goals: Goals = 100,
    groups: Annotated[int, typer.Option(min=4, help="Of 8 episodes each.")] = 512,
    seeds: Annotated[int, typer.Option(min=1, help="Replays of each gate, with other coins.")] = 3,
    gate: Annotated[
        list[str] | None,
        typer.Option(help="Replay only this gate, as in 'stopping=one_coin recall=0.95'. May be repeated."),
    ] = None,
) -> None:
    """The gradient's variance times its cost for each estimator, in a replay of one ungated collection."""
    from omegaconf import OmegaConf

    from ...calibration.files import write_atomically
    from ..benchmarks.clipping import measure_clipping
    from ..benchmarks.rl.job import config_of, fit_for, policy_in
    from ..benchmarks.sketches import stored_collection
    from ..benchmarks.variance import GATES, compare
    from .tables import print_sheet

    own: dict[str, Any] = {
        each or "The default": dict(OmegaConf.from_dotlist(each.split())) for each in gate or ()
    }
    size = fit_for(settings := ["runtime=local", *(overrides or ())])
    data = stored_collection(config_of(policy or policy_in(out, size), *settings), goals, groups, out)
    sheets = [compare(data, own or GATES, seeds), *([] if own else [measure_clipping(data)])]
    if not own:
        write_atomically(out / "variance.md", "\n".join(sheet.markdown() for sheet in sheets).encode())
    for sheet in sheets:
        print_sheet(sheet)


@bench.command()
def training(
    out: Out,
    overrides: Overrides = None,
    policy: Policy = None,
    arms: Annotated[
        list[str] | None,
        typer.Option(help="`claim`, `controls`, `ablation` or `ppo`; repeatable."),
    ] = None,
    ppo: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="For `ppo`: examples/ppo.py.")
    ] = None,
    goals: Goals = 100,
    seconds: Annotated[float | None, typer.Option(min=0.001, help="Of training, in each run.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1)] = None,
    trials: Annotated[int, typer.Option(min=0, help="Runs for each arm, to tune its rate and batch.")] = 0,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at a time, each on one CPU core.")] = None,
    validations: Annotated[int, typer.Option(min=1, help="In each run, at even intervals.")] = 4,
    prompts: Annotated[int, typer.Option(min=1, help="Of each goal, in a validation.")] = 3,
    rate_factor: Annotated[
        float, typer.Option(min=0, help="On every arm's learning rate, for another policy.")
    ] = 1,
    batch_factor: Annotated[float | None, typer.Option(min=0, help="On every arm's batch.")] = None,
) -> None:
    """Train with doomcut and without, and plot the reward against tokens and against the clock.

    The options that have no default follow from the device. On a GPU they aim at under 10 minutes in all.
    """
    from ..benchmarks.rl.comparison import check_sets, compare
    from ..benchmarks.rl.job import fit_for, policy_in
    from ..benchmarks.rl.run import Run

    size = fit_for(settings := ["runtime=local", *(overrides or ())])
    check_sets(arms := arms or [size.arms], ppo)
    base = Run(
        policy=str(policy or policy_in(out, size)),
        settings=(*size.settings, *settings),
        ppo=ppo and str(ppo),
        goals=goals,
        seconds=seconds or size.seconds,
        validations=validations,
        prompts=prompts,
    )
    factors = rate_factor, batch_factor or size.batch_factor
    compare(base, arms, seeds or size.seeds, trials, jobs or size.jobs, out, *factors)
