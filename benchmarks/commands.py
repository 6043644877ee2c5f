"""The options of the benchmarks `logs`, `variance` and `training`."""

from pathlib import Path
from typing import Annotated

import typer

from doomcut.scripts.commands import options

Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        help="Settings that override the config `small-policy`, as `key=value`.", show_default=False
    ),
]
Out = Annotated[
    Path, typer.Option(help="The folder for the results. Those that it holds for the same inputs are reused.")
]
Policy = Annotated[
    Path | None,
    typer.Option(help="The folder of the policy model. By default a small one is trained from scratch."),
]
Goals = Annotated[int, typer.Option(min=1, help="How many TextCraft tasks to use, of depths 1 to 3.")]


def logs(
    source: Annotated[Path, typer.Argument(help="A folder in which each file is a set of logs.")],
    out: Annotated[Path, typer.Option(help="The folder for `table.md` and `results.csv`.")],
    splits: Annotated[
        int, typer.Option(min=1, help="Random splits to average over, for each set and promise.")
    ] = 20,
    promise: Annotated[
        str | None,
        typer.Option(
            help="Test on `new_tasks`, or on more episodes of the same `pool` of tasks. Default: both."
        ),
    ] = None,
    seed: options.Seed = None,
    judge: options.Judge = None,
    judge_layers: options.JudgeLayers = None,
    judge_tokens: options.JudgeTokens = None,
    policy_billions: options.PolicyBillions = None,
) -> None:
    """Compare what doomcut and its baselines save, on several sets of logs.

    The baselines are simple rules such as a turn cap, the method of Ruan et al., and an oracle that knows
    each outcome. All keep 90% of would-be successes.
    """
    given = options.Options(**locals())
    from .logs import compare_sets

    job = given.job()
    compare_sets(
        source, out, splits, [job.promise] if promise else ["new_tasks", "pool"], given.judge(), seed or 0
    )


def variance(
    out: Out,
    overrides: Overrides = None,
    policy: Policy = None,
    goals: Goals = 100,
    groups: Annotated[
        int, typer.Option(min=4, help="Groups to collect, each of 8 episodes of one task.")
    ] = 512,
    seeds: Annotated[int, typer.Option(min=1, help="Replays of each gate, with different random draws.")] = 3,
    gate: Annotated[
        list[str] | None,
        typer.Option(
            help="Replay only a `doomcut.Gate` with these settings, such as `'recall=0.95 skip_below=0'`. "
            "May be repeated."
        ),
    ] = None,
) -> None:
    """Measure whether aborts buy a better policy gradient for the same tokens.

    It collects episodes once without aborts, and replays them under each setting of the gate. The figure is
    the gradient's variance times the tokens generated, over that of plain RLOO. Lower is better.
    """
    from doomcut.calibration.files import write_atomically

    from .clipping import measure_clipping
    from .rl.job import config_of, fit_for, policy_in
    from .sheets import print_sheet
    from .sketches import stored_collection
    from .variance import GATES, compare, read_settings

    own = {each or "The default": read_settings(each) for each in gate or ()}
    size = fit_for(settings := ["runtime=local", *(overrides or ())])
    data = stored_collection(config_of(policy or policy_in(out, size), *settings), goals, groups, out)
    sheets = [compare(data, own or GATES, seeds), *([] if own else [measure_clipping(data)])]
    if not own:
        write_atomically(out / "variance.md", "\n".join(sheet.markdown() for sheet in sheets).encode())
    for sheet in sheets:
        print_sheet(sheet)


def training(
    out: Out,
    overrides: Overrides = None,
    policy: Policy = None,
    arms: Annotated[
        list[str] | None,
        typer.Option(
            help="Which arms to train: `claim` (doomcut and plain GRPO), `controls` (other ways to "
            "save tokens), `ablation` (doomcut with one part changed) or `ppo`. May be repeated."
        ),
    ] = None,
    ppo: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="For `--arms ppo`: the path of `examples/ppo.py`."),
    ] = None,
    goals: Goals = 100,
    seconds: Annotated[float | None, typer.Option(min=0.001, help="Seconds of training in each run.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Runs of each arm, with different seeds.")] = None,
    trials: Annotated[
        int, typer.Option(min=0, help="Extra runs of each arm, to tune its learning rate and batch size.")
    ] = 0,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at a time, each on one CPU core.")] = None,
    validations: Annotated[int, typer.Option(min=1, help="Validations in each run, at even intervals.")] = 4,
    prompts: Annotated[int, typer.Option(min=1, help="Prompts of each task in a validation.")] = 3,
    rate_factor: Annotated[
        float, typer.Option(min=0, help="Multiplies every arm's learning rate, to suit another policy.")
    ] = 1,
    batch_factor: Annotated[
        float | None, typer.Option(min=0, help="Multiplies every arm's batch size.")
    ] = None,
) -> None:
    """Train with doomcut and without, and plot the reward against tokens and against the clock.

    An arm is one way to train. Options without a default are sized for the device: on a GPU, for under 10
    minutes in all.
    """
    from .rl.comparison import check_sets, compare
    from .rl.job import fit_for, policy_in
    from .rl.run import Run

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
