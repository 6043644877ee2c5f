"""An online gate's predictor, from its latest episodes. Each stands for those like it that were aborted."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...calibration import ScoreTable
from ...calibration.methods.gradual import best_ramp
from ...calibration.priority import fit_priority
from ...probes import Scorer
from .dataset import Dataset, Example, dataset_of
from .fitting import fit_scoring, scorer_for
from .predictor import Predictor
from .settings import Settings

WITHIN_GROUPS = 0.7
"""Assumed until the window holds groups."""

Refit = tuple[Predictor, list[tuple[float, float]], int | None]


def refit(examples: Sequence[Example], settings: Settings) -> Refit:
    """Also gives each success's highest priority out of fold with its weight, and the best probe's layer."""
    data = dataset_of(examples)
    (scorer, table, layer), (failure, success) = _score(data, settings), data.mean_rewards()
    gradual = settings.stopping == "gradual"
    priority, values = None, table.priorities
    if values is None:
        priority = fit_priority(table, settings.cost, data.weights)
        values = priority(table.scores, table.tokens)
    rate = float(np.clip(np.average(table.success, weights=data.weights), 0.01, 0.99))
    costs = values + np.log(1 - table.scores + 1e-12)
    first_costs = costs[(known := np.isfinite(costs)) & (known.cumsum(axis=1) == 1)]
    predictor = Predictor(
        scorer=scorer,
        priority=priority,
        failure_reward=failure,
        success_reward=success,
        characters=data.characters,
        plain=data.plain,
        spreads=data.reward_spreads(),
        usual=(rate, float(first_costs.sum() / max(1, len(first_costs)))),
        within_groups=_within_groups(data, rate),
        ramp=0.0 if gradual else None,
        two_sided=settings.stop_successes,
    )
    values = values + predictor.adjustment(table.scores)
    if gradual:
        ramp = _ramp(predictor, replace(table, priorities=values), data.weights, settings)
        predictor = predictor.model_copy(update={"ramp": ramp})
    peaks = table.peaks(values).tolist(), data.weights[table.success].tolist()
    return predictor, list(zip(*peaks, strict=True)), layer


def _score(data: Dataset, settings: Settings) -> tuple[Scorer, ScoreTable, int | None]:
    kind, everything, seed = scorer_for(data, settings), np.ones(len(data.table), bool), settings.seed
    if kind == "combined" and len(data.rounds.round):
        # scikit-learn is slow to import, and applying a gate needs none
        from ...probes.quick import quick_probe
        from .combining import combine

        by_count = settings.stopping == "one_coin" and not settings.stop_successes
        probe = quick_probe(data.rounds, seed)
        scorer, table = combine(data, everything, probe, True, settings.cost, seed, by_count)
        return scorer, table, scorer.layer
    scoring = fit_scoring(data, everything, kind if data.rounds.activations else "auto", seed)
    probe = scoring.scorers.get("probe")
    return scoring.scorers[scoring.chosen], scoring.tables[scoring.chosen], probe.layer if probe else None


def _within_groups(data: Dataset, rate: float) -> float:
    """Half the mean squared gap between two episodes of a group, over the first forecast's squared error."""
    (failure, success), weights = data.mean_rewards(), data.weights
    episodes, successes = (0, 0) if data.past is None else data.past.T[:2]
    errors = data.rewards - failure - (success - failure) * (successes + rate) / (episodes + 1)
    total, first, second = (np.bincount(data.groups, weights * errors**power) for power in range(3))
    pairs, gaps = total @ total - weights @ weights, total @ second - first @ first
    whole = second.sum() / total.sum() + 1e-12
    return float(np.clip((gaps / whole + WITHIN_GROUPS) / (pairs + 1), 1e-4, 1))


def _ramp(predictor: Predictor, table: ScoreTable, weights: np.ndarray, settings: Settings) -> float:
    def before_each_turn(values: np.ndarray, first: float) -> np.ndarray:
        return np.pad(values[:, :-1], ((0, 0), (1, 0)), constant_values=first)

    assert predictor.usual and table.priorities is not None
    failure = np.nan_to_num(before_each_turn(table.scores, np.nan), nan=1 - predictor.usual[0])
    variances = predictor.variance(failure) * weights[:, None] * (table.tokens > 0)
    costs, priorities = (
        table.costs(settings.cost) * weights[:, None],
        before_each_turn(table.priorities, np.nan),
    )
    ramp = best_ramp(priorities, variances, table.tokens, costs, settings.audit_probability or 1)
    return min(ramp, sys.float_info.max)  # JSON has no infinity
