"""What a stopping rule would have done to episodes that ran to their end."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from .table import ScoreTable
from .types import Cost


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
    """Abort each episode at its first `[episodes, rounds]` flag, unless that round was its last."""
    avoided = avoided_rounds(flags, table)
    aborted = avoided.sum(axis=1) > 0

    def saved(cost: Cost) -> float:
        return float(table.costs(cost)[avoided].sum() / max(1, table.costs(cost).sum()))

    kept = ~aborted[table.success]
    return Replay(
        episodes=len(table),
        successes=len(kept),
        aborted=int(aborted.sum()),
        recall=float(kept.mean()) if len(kept) else math.nan,
        recall_interval=_clustered_interval(kept, table.unit[table.success]),
        saved_fraction=saved("generated"),
        saved_total_fraction=None if table.prefilled is None else saved("total"),
    )


def avoided_rounds(flags: np.ndarray, table: ScoreTable) -> np.ndarray:
    """`[episodes, rounds]`: those that were played, and would not have been."""
    avoided = np.zeros(flags.shape, dtype=bool)
    avoided[:, 1:] = (np.logical_or.accumulate(flags, axis=1) & table.decisions)[:, :-1]
    return avoided


def published_share(avoided: np.ndarray, table: ScoreTable) -> float:
    """The saving as Ruan et al. count it, from the `avoided_rounds`.

    They add the tokens of observations and templates, and those of the scored round, which are spent by then.
    """
    costs = published_costs(table)
    counted = avoided.copy()
    counted[:, :-1] |= avoided[:, 1:]
    return float(costs[counted].sum() / max(1, costs.sum()))


def published_costs(table: ScoreTable) -> np.ndarray:
    """`[episodes, rounds]`: each reply with the observation that answers it. The first prompt is left out."""
    costs = table.tokens.copy()
    if table.prefilled is not None:
        costs[:, :-1] += table.prefilled[:, 1:]
    return costs


def overhead_share(flags: np.ndarray, spent: np.ndarray, table: ScoreTable) -> float:
    """What a scorer `spent` on the rounds still played, over the policy's generated and prefilled tokens."""
    return float(spent[~avoided_rounds(flags, table)].sum() / max(1, table.costs("total").sum()))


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
