"""Measures what hidden states add to the text, in each of several ways of reading them."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from doomcut.rollout import Collector, Config, load_config, read_episodes
from doomcut.rollout.engines.hf.engine import load_model
from doomcut.rollout.gating.dataset import Dataset, dataset_of
from doomcut.scripts.commands import pipeline

from .rl.job import (
    Goals,
    Job,
    Out,
    Overrides,
    Policy,
    Shop,
    config_of,
    fit_for,
    goals_of,
    job_named,
    policy_in,
)
from .sheets import Sheet, print_sheet
from .states.auc import auc, lead_error, ordered_pairs
from .states.reading import States, read_states
from .states.variants import TEXT, scores_by_variant

TEST_SHARE = 1 / 3
FEW_SHARE = 0.1
GOALS_OF_CONFIG = 50


def main(
    out: Out,
    overrides: Overrides = None,
    job: Annotated[str, typer.Option(help="`textcraft`, `deep` or `webshop`.")] = "textcraft",
    config: Annotated[
        str | None, typer.Option(help="A config to run with its own model, in place of a job.")
    ] = None,
    policy: Policy = None,
    shop: Shop = None,
    goals: Goals = None,
    episodes: Annotated[int, typer.Option(min=30, help="Episodes to collect.")] = 3000,
) -> None:
    """Collect episodes of a job, and compare scorers by their AUC within a task.

    The last third of the episodes is the test. The scorers are fitted on the rest, and on a tenth of those.
    The collection is an ordinary run, which `doomcut evaluate` can read. Its folder has the job's name.
    """
    if config:
        name = title = Path(config).stem
        loaded = load_config(config, overrides or ())
        goals = goals or GOALS_OF_CONFIG
    else:
        chosen = job_named(job)
        name = job
        title = chosen.title
        loaded = _config_of_job(chosen, chosen.settings_with(overrides, shop), policy, out)
        goals = goals or chosen.goals
    tasks = json.dumps(goals_of(loaded, goals))
    pool = load_config(loaded, [f"env.tasks={tasks}", f"episodes={episodes}", "calibration.promise=pool"])
    data, states = _collected(pool, out / name)
    print_sheet(compare(data, states, title=title))


def _config_of_job(job: Job, settings: Sequence[str], policy: Path | None, out: Path) -> Config:
    if policy is None:
        policy = policy_in(out, fit_for(settings), config_of("unused", *settings, source=job.source))
    return config_of(policy, *settings, source=job.source)


def _collected(config: Config, folder: Path) -> tuple[Dataset, States]:
    pipeline.collect(config, folder, None, folder.exists())
    # Episodes are stored as they finish, so in that order the last ones would be the longest.
    episodes = sorted(read_episodes(folder), key=lambda episode: episode.spec.visit)
    data = dataset_of([episode.example() for episode in episodes])
    data = replace(data, rows=replace(data.rows, activations={}))
    collector = Collector(config)
    model = load_model(collector.model_path, config.engine.device, config.model.dtype)
    return data, read_states(model, episodes, data.rows, collector.policy.layers)


def compare(data: Dataset, states: States, *, title: str) -> Sheet:
    order = np.arange(len(data.table))
    most = round(len(order) * (1 - TEST_SHARE))
    tested = data.rows.episode >= most
    episode = data.rows.episode[tested]
    labels = {
        "failed": ~data.table.success[episode],
        "task": data.table.task[episode].astype(str),
        "turn": data.rows.turn[tested],
    }
    header = ["Scorer"]
    cells: dict[str, list[str]] = {}
    for count in (max(20, round(most * FEW_SHARE)), most):
        header.append(f"{count:,} episodes")
        variants = scores_by_variant(data, states, fit=order < count)
        pairs = {name: ordered_pairs(scores[tested], **labels) for name, scores in variants.items()}
        for name, own in pairs.items():
            lead = f"{auc(own) - auc(pairs[TEXT]):+.3f} ± {lead_error(own, over=pairs[TEXT]):.3f}"
            cells.setdefault(name, []).append(f"{auc(own):.3f}" if name == TEXT else lead)
    note = (
        f"The first row is the AUC within a task and turn, on {len(order) - most:,} other episodes. The "
        "other rows add hidden states to the text, and give the change with its standard error. "
        f"{data.table.success.mean():.0%} of the episodes succeed."
    )
    return Sheet(f"Hidden states on {title}", header, [[name, *row] for name, row in cells.items()], note)
