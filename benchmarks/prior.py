"""Fits the prior of the scorer `combined` on several sets of logs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from doomcut.calibration.files import write_json
from doomcut.probes.combined import Combined
from doomcut.probes.prior import Prior
from doomcut.rollout.gating.dataset import Dataset
from doomcut.rollout.gating.fitting import fit_scorer
from doomcut.rollout.transcripts.files import log_files
from doomcut.scripts.commands.sources import Job, Logs, read_logs, source_of_logs
from doomcut.scripts.console import results


def read_sets(folder: Path) -> dict[str, Logs]:
    """Read each file that is directly in the folder as a set."""
    sets = {}
    for file in log_files(folder):
        if file.parent == folder:
            results.print(f"\n{file.name}", style="bold")
            sets[file.name.partition(".json")[0]] = read_logs(file)
    if not sets:
        raise ValueError(f"{folder} is not a folder with files of logs directly in it")
    return sets


def fits_without_a_prior(data: Dataset) -> list[Combined]:
    """Fit a set as it would be for new tasks, and as it would be for a pool."""
    blank = replace(data, prior=Prior())
    everything = np.ones(len(data.table), bool)
    fits = [fit_scorer(blank, everything, same_tasks=each, simple_rules=False) for each in (False, True)]
    return [fit.scorer.combined for fit in fits if fit.scorer.combined]


def prior_of(fits: Iterable[Combined]) -> Prior:
    """Take each input's mean weight, over the fits in which that input varies."""
    failure = defaultdict(list)
    remaining = defaultdict(list)
    for fit in fits:
        for index, name in enumerate(fit.inputs):
            if fit.scales[index]:
                failure[name].append(fit.failure_logit[index])
                remaining[name].append(fit.log_remaining[index])
    return Prior(
        failure_logit={name: round(float(np.mean(each)), 3) for name, each in failure.items()},
        log_remaining={name: round(float(np.mean(each)), 3) for name, each in remaining.items()},
    )


def main(
    source: Annotated[Path, typer.Argument(help="A folder in which each file is a set of logs.")],
    out: Annotated[Path, typer.Option(help="The file to write, such as probes/prior.json.")],
) -> None:
    """Fit the weights that the scorer starts from. Every set counts the same, whatever its size."""
    fits = []
    for logs in read_sets(source).values():
        fits += fits_without_a_prior(source_of_logs(logs, Job()).data)
    write_json(out, prior_of(fits).model_dump())
