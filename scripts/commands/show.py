"""`doomcut show`: an episode with its score at each turn, or a list of those that a gate stops."""

from pathlib import Path
from typing import Annotated

import typer

from .options import (
    Cost,
    Delta,
    Group,
    Messages,
    Method,
    Options,
    Promise,
    Recall,
    Reward,
    Rewards,
    RewardsBy,
    Scorer,
    Seed,
    SuccessAt,
    Task,
    Unit,
)


def show(
    source: Annotated[Path, typer.Argument(help="Logs (a file or a folder), or the folder of a run.")],
    episode: Annotated[
        str | None,
        typer.Argument(help="Its number in the logs (from 1), its id in a run, or `task=NAME`."),
    ] = None,
    cascade: Annotated[
        Path | None,
        typer.Option(
            help="Score with this file from `doomcut calibrate`, or a saved gate. It needs no rewards."
        ),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Print messages and lists in full.")] = False,
    recall: Recall = None,
    method: Method = None,
    promise: Promise = None,
    seed: Seed = None,
    scorer: Scorer = None,
    cost: Cost = None,
    delta: Delta = None,
    task: Task = None,
    reward: Reward = None,
    messages: Messages = None,
    unit: Unit = None,
    group: Group = None,
    rewards: Rewards = None,
    success_at: SuccessAt = None,
    rewards_by: RewardsBy = None,
) -> None:
    """Print an episode turn by turn, and why it would be aborted.

    Without EPISODE, it lists the episodes that are flagged (judged to look doomed), successes first.

    The failure score is the predicted chance of failure after each turn but the last. "Went wrong here"
    marks its largest rise, which may come later than the mistake. The reason names what raised it most:
    errors, repetition, length, wording or the task's history. An episode with far to go is flagged at a
    lower score than one that is nearly over.

    A run that was scored live shows those scores. Otherwise the episodes are dealt into four parts, and each
    part is scored by a model made from the other three, as in the report of `evaluate`. Control characters
    in a log are spelled out.
    """
    options = Options(**locals())
    from .showing import show_episodes

    show_episodes(options, episode, cascade, full)
