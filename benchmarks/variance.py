"""Measures each estimator's variance times its cost, and the bias from clipping, on one collection."""

from typing import Annotated

import typer

from doomcut.calibration.files import write_atomically

from .clipping import measure_clipping
from .replays import GATES, compare, read_settings
from .rl.job import Out, Overrides, Policy, config_of, fit_for, policy_in
from .sheets import print_sheet
from .sketches import stored_collection


def main(
    out: Out,
    overrides: Overrides = None,
    policy: Policy = None,
    goals: Annotated[int, typer.Option(min=1, help="How many TextCraft tasks to use.")] = 100,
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
    own_gates = {each or "The default": read_settings(each) for each in gate or ()}
    settings = ["runtime=local", *(overrides or ())]
    policy = policy or policy_in(out, fit_for(settings))
    data = stored_collection(config_of(policy, *settings), goals, groups, out)
    if own_gates:
        sheets = [compare(data, own_gates, seeds)]
    else:
        sheets = [compare(data, GATES, seeds), measure_clipping(data)]
        write_atomically(out / "variance.md", "\n".join(sheet.markdown() for sheet in sheets).encode())
    for sheet in sheets:
        print_sheet(sheet)
