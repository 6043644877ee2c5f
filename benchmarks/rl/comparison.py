"""Trains each arm of a job on every seed, after tuning it if asked to."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .arms import ABLATIONS, ARMS, CONTROLS, OURS, PLAIN, PPO, TRIED, WATCHED, Knobs
from .results import Trained
from .run import Result, Run
from .store import Store

TUNING_SEED = 100
TUNING_SHARE = 0.5
"""A trial gets this share of the budget."""

SETS = {
    "claim": [PLAIN, OURS],
    "controls": [*CONTROLS],
    "ablation": [PLAIN, OURS, *ABLATIONS],
    "overhead": [PLAIN, *WATCHED],
    "ppo": [*PPO],
}


def check_sets(sets: Sequence[str], ppo: Path | None) -> None:
    unknown = set(sets) - set(SETS)
    if unknown:
        raise ValueError(f"--arms takes {', '.join(SETS)}, not {min(unknown)}")
    if "ppo" in sets and not ppo:
        raise ValueError("the PPO arms need their learner: add --ppo examples/ppo.py")


@dataclass(frozen=True)
class Comparison:
    """The factors move every arm's rate and batch from the values that suit the tiny policy on a CPU."""

    job: str
    base: Run
    store: Store
    rate_factor: float = 1
    batch_factor: float = 1

    def train(self, arms: Sequence[str], *, seeds: int, tune: bool) -> dict[str, Trained]:
        """Go seed by seed, so that a slow spell of the machine falls on every arm."""
        runs = {name: self._run(name, self._knobs(ARMS[name].tuned_as, tune=tune)) for name in arms}
        untrained = self.base.model_copy(update={"validations": 0, "ppo": None})
        every = {"the starting policy": untrained, **runs}
        wanted = {}
        for seed in range(seeds):
            for name, run in every.items():
                wanted[name, seed] = run.model_copy(update={"seed": seed})
        results = self._results(wanted)
        starts = [results["the starting policy", seed] for seed in range(seeds)]
        return {
            name: Trained(run, starts, [results[name, seed] for seed in range(seeds)])
            for name, run in runs.items()
        }

    def _run(self, arm: str, knobs: Knobs) -> Run:
        return ARMS[arm].run(self.base, knobs, rate_factor=self.rate_factor, batch_factor=self.batch_factor)

    def _knobs(self, arm: str, *, tune: bool) -> Knobs:
        tried = TRIED[self.job][arm]
        if not tune:
            return tried[0]
        shorter = {"seed": TUNING_SEED, "validations": 1, "tokens": round(self.base.tokens * TUNING_SHARE)}
        trials = {(arm, knobs): self._run(arm, knobs).model_copy(update=shorter) for knobs in tried}
        results = self._results(trials)
        return max(tried, key=lambda knobs: results[arm, knobs].points[-1].reward)

    def _results(self, runs: Mapping[tuple[str, Any], Run]) -> dict[tuple[str, Any], Result]:
        """Each key begins with an arm's name."""
        labels = [f"{self.job}, {arm}" for arm, _ in runs]
        with ThreadPoolExecutor(self.store.processes) as threads:
            return dict(zip(runs, threads.map(self.store.result, labels, runs.values()), strict=True))
