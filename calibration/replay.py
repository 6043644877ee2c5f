"""Works out what a rule would have done to episodes that ran to their end."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from .table import ScoreTable


@dataclass(frozen=True)
class Replay:
    """What a gate or a cascade would have done to episodes that ran to their end."""

    episodes: int
    """How many there were."""
    successes: int
    """How many of them succeeded."""
    aborted: int
    """How many would have been aborted."""
    recall: float
    """The share of the successes not aborted; NaN without successes."""
    recall_interval: tuple[float, float]
    """A 95% interval, which allows for correlation within a task."""
    saved_fraction: float
    """The share of all generated tokens that came after an abort."""
    saved_total_fraction: float | None = None
    """The same for generated and prefilled tokens together, where the latter are known."""


def replay(flags: np.ndarray, table: ScoreTable) -> Replay:
    """Abort each episode at its first `[episodes, turns]` flag, unless that turn was its last."""
    avoided = avoided_rounds(flags, table)
    aborted = avoided.sum(axis=1) > 0
    kept = ~aborted[table.success]
    return Replay(
        episodes=len(table),
        successes=len(kept),
        aborted=int(aborted.sum()),
        recall=float(kept.mean()) if len(kept) else math.nan,
        recall_interval=_clustered_interval(kept, table.unit[table.success]),
        saved_fraction=share_of(table.tokens, avoided),
        saved_total_fraction=None if table.prefilled is None else share_of(table.costs("total"), avoided),
    )


def avoided_rounds(flags: np.ndarray, table: ScoreTable) -> np.ndarray:
    """Mark the `[episodes, turns]` that ran, and that an abort at the first flag would have avoided."""
    stopped = np.logical_or.accumulate(flags, axis=1) & table.decisions
    avoided = np.zeros(flags.shape, dtype=bool)
    avoided[:, 1:] = stopped[:, :-1]
    return avoided


def share_of(costs: np.ndarray, mask: np.ndarray) -> float:
    """Give the share of the `[episodes, turns]` costs that the mask covers."""
    return float(costs[mask].sum() / max(1, costs.sum()))


def overhead_share(avoided: np.ndarray, spent: np.ndarray, table: ScoreTable) -> float:
    """Give what a scorer `spent` on the turns that still ran, as a share of all the policy's tokens."""
    return float(spent[~avoided].sum() / max(1, table.costs("total").sum()))


def _clustered_interval(kept: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    """Give Clopper-Pearson's at the effective sample size, since one unit's successes are lost together."""
    if not len(kept):
        return 0.0, 1.0
    share = kept.mean()
    unit = np.unique(units, return_inverse=True)[1]
    if share in (0, 1):
        # There is no spread to go by, so assume the worst: all of a unit's successes fare alike.
        size = len(kept) ** 2 / (np.bincount(unit) ** 2).sum()
    else:
        variance = (np.bincount(unit, kept - share) ** 2).sum() / len(kept) ** 2
        size = share * (1 - share) / max(variance, share * (1 - share) / len(kept))
    hits = share * size
    misses = (1 - share) * size
    low = float(betaincinv(hits, misses + 1, 0.025)) if hits else 0.0
    high = float(betaincinv(hits + 1, misses, 0.975)) if misses else 1.0
    return low, high
