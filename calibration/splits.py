"""The one splitter: which episodes fit, which calibrate, and which are held out."""

from dataclasses import dataclass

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


def sample_size(units: np.ndarray, promise: Promise) -> int:
    return 1 if promise == "pool" else int(np.unique(units, return_counts=True)[1].max())
