"""Compares training with doomcut against other ways to train."""

from pathlib import Path
from typing import Annotated

import typer

from doomcut.calibration.files import write_atomically
from doomcut.scripts.report.plots import png

from .rl.arms import OURS
from .rl.comparison import SETS, Comparison, check_sets
from .rl.job import Goals, Out, Overrides, Policy, Shop, config_of, fit_for, job_named, policy_in
from .rl.results import Trained, plot, profile_sheet, rewards_sheet
from .rl.run import Run
from .rl.store import Store
from .sheets import print_sheet


def main(
    out: Out,
    overrides: Overrides = None,
    job: Annotated[
        list[str] | None, typer.Option(help="`textcraft`, `deep` or `webshop`. May be repeated.")
    ] = None,
    arms: Annotated[
        list[str] | None,
        typer.Option(
            help="Which arms to train: `claim` (doomcut and plain GRPO), `controls` (those and other ways to "
            "save tokens), `ablation` (doomcut with one part changed), `overhead` (plain GRPO, with and "
            "without a gate in shadow mode) or `ppo`. May be repeated."
        ),
    ] = None,
    shop: Shop = None,
    policy: Policy = None,
    ppo: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="For `--arms ppo`: the path of `examples/ppo.py`."),
    ] = None,
    goals: Goals = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Each run's budget of tokens: generated, prefilled and trained on."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Runs of each arm, on the seeds from 0.")] = None,
    tune: Annotated[
        bool,
        typer.Option(help="Repeat each arm's trials, in place of taking the values that did best before."),
    ] = False,
    processes: Annotated[
        int | None, typer.Option(min=1, help="Runs at a time, each on one CPU core.")
    ] = None,
    validations: Annotated[int, typer.Option(min=1, help="Validations in each run, at even intervals.")] = 4,
    prompts: Annotated[int | None, typer.Option(min=1, help="Episodes of each task in a validation.")] = None,
    rate_factor: Annotated[
        float, typer.Option(min=0, help="Multiplies every arm's learning rate, to suit another policy.")
    ] = 1,
    batch_factor: Annotated[
        float | None, typer.Option(min=0, help="Multiplies every arm's batch size.")
    ] = None,
) -> None:
    """Train with doomcut and without, and plot the reward against the clock.

    An arm is one way to train. Each run ends at a budget of tokens, and the time is recorded.
    Options without a default are sized for the job and the device.
    """
    size = fit_for(overrides or ())
    overrides = [*size.settings, *(overrides or ())]
    sets = arms or [size.arms]
    check_sets(sets, ppo)
    jobs = {name: job_named(name) for name in job or size.jobs}
    # A job whose data is missing must fail now, and not after the others have run.
    configs = {}
    for name, chosen in jobs.items():
        configs[name] = config_of("unused", *chosen.settings_with(overrides, shop), source=chosen.source)
        configs[name].env.task_names()

    panels = []
    with Store(out / "runs", processes or size.processes) as store:
        for name, chosen in jobs.items():
            base = Run(
                policy=str(policy or policy_in(out, size, configs[name])),
                source=chosen.source,
                settings=chosen.settings_with(overrides, shop),
                ppo=str(ppo) if ppo else None,
                goals=goals or chosen.goals,
                tokens=tokens or size.tokens or chosen.tokens,
                validations=validations,
                prompts=prompts or chosen.prompts,
            )
            comparison = Comparison(name, base, store, rate_factor, batch_factor or size.batch_factor)
            for each in sets:
                trained = comparison.train(SETS[each], seeds=seeds or size.seeds, tune=tune)
                panels.append((chosen.title, trained))
    _report(panels, out)


def _report(panels: list[tuple[str, dict[str, Trained]]], out: Path) -> None:
    sheets = []
    for title, arms in panels:
        sheets.append(rewards_sheet(title, arms, ours=OURS if OURS in arms else list(arms)[-1]))
        sheets.append(profile_sheet(title, arms))
    write_atomically(out / "training.png", png(plot(panels)))
    write_atomically(out / "tables.md", "\n".join(sheet.markdown() for sheet in sheets).encode())
    for sheet in sheets:
        print_sheet(sheet)
