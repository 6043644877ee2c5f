"""Fit a scorer and a priority on a training run's own episodes, some of whose fellows were aborted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from ...calibration.priority import Priority, fit_priority
from ...calibration.types import Cost
from ...probes import Scorer, ScorerKind
from ..tabulate import tabulate
from ..types import Episode


class Predictor(BaseModel, frozen=True):
    scorer: Scorer
    priority: Priority
    failure_reward: float
    success_reward: float
    """The mean rewards, which turn a score into a predicted reward."""


def refit(
    episodes: Sequence[Episode], kind: ScorerKind | None, cost: Cost, seed: int
) -> tuple[Predictor, np.ndarray, int | None]:
    """Also gives `[successes, (peak priority, audit weight)]` out of fold, and the best probe's layer.

    Without a `kind`, it takes the scorer with the least loss.
    """
    from ...probes.fitting import fit_scorers  # slow to import, and the scorer needs only `Predictor`

    table, rounds = tabulate(episodes)
    weights = np.array([episode.audit_weight for episode in episodes])
    fitted = fit_scorers(replace(rounds, weight=weights[table.decisions.nonzero()[0]]), seed)
    chosen = fitted[kind] if kind else min(fitted.values(), key=lambda fit: fit.loss)
    table.scores[table.decisions] = chosen.out_of_fold
    priority = fit_priority(table, cost, weights)
    rewards = np.array([episode.reward for episode in episodes])
    failure, success = (np.average(rewards[r], weights=weights[r]) for r in (~table.success, table.success))
    peaks = table.peaks(priority(table.scores, table.tokens))
    return (
        Predictor(scorer=chosen.scorer, priority=priority, failure_reward=failure, success_reward=success),
        np.column_stack([peaks, weights[table.success]]),
        fitted["probe"].scorer.layer if "probe" in fitted else None,
    )
