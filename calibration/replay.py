"""What a stopping rule would have done to episodes that were played to their end."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from .table import ScoreTable


@dataclass(frozen=True)
class Replay:
    episodes: int
    successes: int
    aborted: int
    recall: float
    """The share of the successes not aborted; NaN without successes."""
    recall_interval: tuple[float, float]
    """95%."""
    saved_fraction: float
    """The share of all generated tokens that came after an abort."""


def replay(flags: np.ndarray, table: ScoreTable) -> Replay:
    """Abort each episode at its first `[episodes, rounds]` flag, unless that round was its last."""
    flags = flags & table.decisions
    aborted = flags.sum(axis=1) > 0
    saved = table.remaining[aborted, flags.argmax(axis=1)[aborted]].sum()
    kept = ~aborted[table.success]
    return Replay(
        episodes=len(table),
        successes=len(kept),
        aborted=int(aborted.sum()),
        recall=float(kept.mean()) if len(kept) else math.nan,
        recall_interval=_clustered_interval(kept, table.unit[table.success]),
        saved_fraction=float(saved / max(1, table.tokens.sum())),
    )


def _clustered_interval(kept: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """Clopper-Pearson at the effective sample size, since successes of one unit are lost together."""
    if not len(kept):
        return 0.0, 1.0
    share, unit = kept.mean(), np.unique(units, return_inverse=True)[1]
    if share in (0, 1):
        size = len(kept) ** 2 / (np.bincount(unit) ** 2).sum()  # no spread to go by, so assume the worst
    else:
        variance = (np.bincount(unit, kept - share) ** 2).sum() / len(kept) ** 2
        size = share * (1 - share) / max(variance, share * (1 - share) / len(kept))
    hits, misses = share * size, (1 - share) * size
    return (
        float(betaincinv(hits, misses + 1, 0.025)) if hits else 0.0,
        float(betaincinv(hits + 1, misses, 0.975)) if misses else 1.0,
    )
