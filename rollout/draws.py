"""Which task each visit plays. A promise holds for the way in which its tasks were drawn."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from .config import Config
from .types import EpisodeSpec


def draw_episodes(config: Config, visits: range, phase: str = "collect") -> Iterator[EpisodeSpec]:
    """For `pool`, each task is an independent draw from the whole pool. For `new_tasks`, the pool is played
    through in shuffled passes, which keeps the most episodes of any one task as low as it can be.
    """
    tasks = config.env.task_names()

    @lru_cache(maxsize=1)
    def one_pass(number: int) -> np.ndarray:
        rng = np.random.default_rng([config.seed, number])
        return rng.choice(len(tasks), size=len(tasks), replace=config.calibration.promise == "pool")

    for visit in visits:
        number, place = divmod(visit, len(tasks))
        yield EpisodeSpec(tasks[one_pass(number)[place]], visit, seed=config.seed, phase=phase)
