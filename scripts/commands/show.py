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
    Scorer,
    Seed,
    SuccessAt,
    Task,
    Unit,
)


def show(
    source: Annotated[Path, typer.Argument(help="Logs, or a run.")],
    episode: Annotated[
        str | None,
        typer.Argument(help="Its number or id, or task=NAME. Without it, the stopped ones are listed."),
    ] = None,
    cascade: Annotated[Path | None, typer.Option(help="Replay this cascade, or a saved gate.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Shorten no message, and no list.")] = False,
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
) -> None:
    """Print an episode with its score at each turn, where it went wrong, and why it was stopped."""
    options = Options(**locals())
    from .showing import show_episodes

    show_episodes(options, episode, cascade, full)
