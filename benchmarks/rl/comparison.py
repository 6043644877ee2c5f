"""Tune the arms, train each on every seed, and write the tables and the plot."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from doomcut.calibration.files import write_atomically
from doomcut.scripts.report.plots import png

from ..sheets import print_sheet
from .arms import ABLATIONS, ARMS, CONTROLS, OUR_PPO, OURS, PLAIN, PPO, TUNING_SEED, climb
from .job import GROUP
from .results import Trained, plot, profile_sheet, rewards_sheet
from .run import Run
from .store import Store

SETS = {
    "claim": [PLAIN, OURS],
    "controls": [*CONTROLS],
    "ablation": [PLAIN, OURS, *ABLATIONS],
    "ppo": [*PPO],
}


def check_sets(sets: Sequence[str], ppo: Path | None) -> None:
    if unknown := set(sets) - set(SETS):
        raise ValueError(f"--arms takes {', '.join(SETS)}, not {min(unknown)}")
    if "ppo" in sets and not ppo:
        raise ValueError("the PPO arms need their learner: add --ppo examples/ppo.py")


def compare(
    base: Run,
    sets: Sequence[str],
    seeds: int,
    trials: int,
    jobs: int,
    out: Path,
    rate_factor: float = 1,
    batch_factor: float = 1,
) -> None:
    """The factors move every arm's rate and batch from the values that suit the small policy on a CPU."""
    names, runs = {name for each in sets for name in SETS[each]}, {}
    with Store(out / "runs", jobs) as store, ThreadPoolExecutor(jobs) as threads:

        def tuned(name: str) -> Run:
            @cache
            def reward(run: Run) -> float:
                trial = run.model_copy(update={"seed": TUNING_SEED, "validations": 2})
                return float(np.mean([point.reward for point in store.result(name, trial).points]))

            arm = ARMS[name]
            start = arm.run(runs[arm.like] if arm.like else base)
            factor = arm.batch_factor if arm.like else batch_factor
            changes = {
                "rate": start.rate * (arm.rate_factor if arm.like else rate_factor),
                "episodes": max(GROUP, int(start.episodes * factor)),
                "ppo": base.ppo if name in PPO else None,
            }
            return climb(start.model_copy(update=changes), arm.knobs, reward, trials)

        for dependent in (False, True):
            stage = [name for name, arm in ARMS.items() if name in names and bool(arm.like) == dependent]
            runs |= zip(stage, list(threads.map(tuned, stage)), strict=True)
        trained = train_all(store, runs, seeds, jobs)
    report([{name: trained[name] for name in SETS[each]} for each in sets], out, (OURS, OUR_PPO))


def train_all(store: Store, runs: Mapping[str, Run], seeds: int, jobs: int) -> dict[str, Trained]:
    """Seed by seed, so that a slow spell of the machine falls on every arm."""
    untrained = {"validations": 0, "ppo": None}
    every = {"the starting policy": next(iter(runs.values())).model_copy(update=untrained), **runs}
    wanted = [
        (name, run.model_copy(update={"seed": seed})) for seed in range(seeds) for name, run in every.items()
    ]
    with ThreadPoolExecutor(jobs) as threads:
        results = list(threads.map(store.result, *zip(*wanted, strict=True)))
    starts, *others = (results[place :: len(every)] for place in range(len(every)))
    return {name: Trained(run, starts, own) for (name, run), own in zip(runs.items(), others, strict=True)}


def report(panels: Sequence[Mapping[str, Trained]], out: Path, leaders: Sequence[str]) -> None:
    """Each panel has one of the `leaders`, whose lead over the other arms is shown."""
    arms = {name: trained for panel in panels for name, trained in panel.items()}
    sheets = [rewards_sheet(panel, next(name for name in leaders if name in panel)) for panel in panels]
    sheets.append(profile_sheet(arms))
    write_atomically(out / "training.png", png(plot(panels)))
    write_atomically(out / "tables.md", "\n".join(sheet.markdown() for sheet in sheets).encode())
    for sheet in sheets:
        print_sheet(sheet)
