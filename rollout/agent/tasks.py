"""Which task each visit runs. A promise holds for the way in which its tasks were drawn."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ..config import Config
from ..types import EpisodeSpec

SERIES = 10**9
"""A run that sets its gated collection aside numbers its further visits from the next multiple of this. Those
run the tasks of the visits from 0, so the labelled collection has the tasks that a fresh one would have."""


def draw_episodes(config: Config, visits: range, phase: str = "collect") -> Iterator[EpisodeSpec]:
    """Yield an episode for each visit, with its task drawn as the calibration's promise requires.

    For `pool`, each task is an independent draw from the whole pool. For `new_tasks`, the sampling units
    are gone through in shuffled passes, one task of each, which keeps a unit's episodes as few as can be.
    """
    tasks = config.env.task_names()
    pool = config.calibration.promise == "pool"
    units = np.arange(len(tasks)) if pool else config.env.task_units()
    by_unit = np.argsort(units, kind="stable")
    _, starts, sizes = np.unique(units[by_unit], return_index=True, return_counts=True)

    @lru_cache(maxsize=1)
    def one_pass(number: int) -> np.ndarray:
        rng = np.random.default_rng([config.seed, number])
        drawn = rng.choice(len(sizes), size=len(sizes), replace=pool)
        return by_unit[starts[drawn] + rng.integers(sizes[drawn])]

    for visit in visits:
        number, place = divmod(visit % SERIES, len(sizes))
        yield EpisodeSpec(tasks[int(one_pass(number)[place])], visit, seed=config.seed, phase=phase)
