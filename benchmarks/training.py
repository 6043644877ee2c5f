"""Compares training with doomcut against other ways to train."""

from pathlib import Path
from typing import Annotated

import typer

from .rl.comparison import check_sets, compare
from .rl.job import Goals, Out, Overrides, Policy, fit_for, policy_in
from .rl.run import Run


def main(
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
    settings = ["runtime=local", *(overrides or ())]
    size = fit_for(settings)
    arms = arms or [size.arms]
    check_sets(arms, ppo)
    base = Run(
        policy=str(policy or policy_in(out, size)),
        settings=(*size.settings, *settings),
        ppo=str(ppo) if ppo else None,
        goals=goals,
        seconds=seconds or size.seconds,
        validations=validations,
        prompts=prompts,
    )
    compare(
        base,
        arms,
        seeds=seeds or size.seeds,
        trials=trials,
        jobs=jobs or size.jobs,
        out=out,
        rate_factor=rate_factor,
        batch_factor=batch_factor or size.batch_factor,
    )
