"""Splits episodes into a fit part, a calibration part and a test part, without looking at outcomes.

A recall guarantee needs independent *samples*, so a split keeps each sample whole. Under the promise
`new_tasks`, a sample is a task with all its episodes. Under `pool`, it is one episode or one group.

Only `certified` needs the fit part and the calibration part to be apart. `expected` uses both for both.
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

    def samples_of(self, units: np.ndarray) -> np.ndarray:
        """Return each episode's independent sample, given its unit."""
        if self.samples is not None:
            return self.samples
        return np.arange(len(units)) if self.sample_size == 1 else units


def split_episodes(
    units: np.ndarray, promise: Promise, calibrate_share: float, test_share: float, seed: int
) -> Split:
    """Split by unit. No unit is ever in both the fit part and the test part.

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
    fit = ~calibrate & ~test
    return Split(fit=fit, calibrate=calibrate, test=test, sample_size=sample_size(unit, promise))


def split_samples(samples: np.ndarray, calibrate_share: float, test_share: float, seed: int) -> Split:
    """Split so that each sample goes whole to one part.

    Under `pool`, a scorer that learns the tasks must be tested on more episodes of those same tasks, as it
    will be used. A sample is then a group of rollouts, and a task may be in all three parts.
    """
    return replace(split_episodes(samples, "new_tasks", calibrate_share, test_share, seed), samples=samples)


def rotation(samples: np.ndarray, seed: int, parts: int = 4) -> list[Split]:
    """Make splits whose test parts hold each episode exactly once. Half of the rest fits, half calibrates."""
    names, sample = np.unique(samples, return_inverse=True)
    place = np.random.default_rng(seed).permutation(len(names))[sample]
    odd = place // parts % 2 == 1
    size = sample_size(sample, "new_tasks")
    tests = [place % parts == part for part in range(parts)]
    return [
        Split(fit=~test & ~odd, calibrate=~test & odd, test=test, sample_size=size, samples=samples)
        for test in tests
        if test.any()
    ]


def sample_size(units: np.ndarray, promise: Promise) -> int:
    return 1 if promise == "pool" else int(np.unique(units, return_counts=True)[1].max())
