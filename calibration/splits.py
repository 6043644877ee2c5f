"""## Promises

The *promise* (`calibration.promise`) says which future episodes the recall holds for. It also sets what
counts as one independent *sample*. G is the most episodes in a sample.

- **`new_tasks`** holds for unseen tasks like the calibrated ones. A sample is a task (on WebShop, a product)
  with all its episodes, and a run draws tasks in shuffled passes through the pool. Many tasks with one
  episode each calibrate far better than few tasks with many.
- **`pool`** holds for more episodes from the same pool of tasks, as in most RL training, and suits small
  pools. A sample is one episode, so G = 1, and a run draws each task independently.

Under `pool`, a run's calibration part is a random share of all episodes, and only the rest is split by task.
Its test figures are then for unseen tasks, which `pool` does not cover, so a probe that recognises tasks can
show a recall there slightly under the target. Logs and the scorer `combined` are instead tested on other
episodes of the same tasks. Their sample is a group of rollouts, where the logs name one.
"""

from dataclasses import dataclass, replace

import numpy as np

from .types import Promise


@dataclass(frozen=True, eq=False)
class Split:
    """Three boolean masks over the episodes; each episode is in exactly one."""

    fit: np.ndarray
    calibrate: np.ndarray
    test: np.ndarray
    sample_size: int
    """G: the most episodes in one independent sample."""
    samples: np.ndarray | None = None
    """Each episode's sample, where that is not its unit."""


def split_episodes(
    units: np.ndarray, promise: Promise, calibrate_share: float, test_share: float, seed: int
) -> Split:
    """Split without looking at outcomes. No unit is ever in both the fit part and the test part.

    For `new_tasks`, each unit goes whole to one part. For `pool`, the calibration part is a random share of
    the episodes, whatever their unit, and so is itself an independent draw from the whole pool.
    """
    rng = np.random.default_rng(seed)
    names, unit = np.unique(units, return_inverse=True)
    place = (rng.permutation(len(names))[unit] + 0.5) / len(names)
    if promise == "pool":
        calibrate = (rng.permutation(len(units)) + 0.5) / len(units) < calibrate_share
        test = ~calibrate & (place < test_share / (1 - calibrate_share))
    else:
        test = place < test_share
        calibrate = ~test & (place < test_share + calibrate_share)
    return Split(~calibrate & ~test, calibrate, test, sample_size(unit, promise))


def split_samples(samples: np.ndarray, calibrate_share: float, test_share: float, seed: int) -> Split:
    """Each sample goes whole to one part.

    Under `pool`, a scorer that learns the tasks must be tested on more episodes of those same tasks, as it
    will be used. A sample is then a group of rollouts, and a task may be in all three parts.
    """
    return replace(split_episodes(samples, "new_tasks", calibrate_share, test_share, seed), samples=samples)


def rotation(samples: np.ndarray, seed: int, parts: int = 4) -> list[Split]:
    """Splits whose test parts hold each episode exactly once. The rest fits and calibrates, half each."""
    names, sample = np.unique(samples, return_inverse=True)
    place, size = (
        np.random.default_rng(seed).permutation(len(names))[sample],
        sample_size(sample, "new_tasks"),
    )
    tests, odd = (place % parts == part for part in range(parts)), place // parts % 2 == 1
    return [Split(~test & ~odd, ~test & odd, test, size, samples) for test in tests if test.any()]


def sample_size(units: np.ndarray, promise: Promise) -> int:
    return 1 if promise == "pool" else int(np.unique(units, return_counts=True)[1].max())
