"""Fits the scorer `combined` on a data set, with the task's history, and lets the simple rules compete."""

import numpy as np

from ...calibration import ScoreTable
from ...calibration.replay import avoided_rounds
from ...calibration.types import Cost
from ...probes import Scorer
from ...probes.combined import Inputs, Ranking
from ...probes.combined_fitting import Targets, fit_combined
from ...probes.fitting import Fitted, folds_of
from ...probes.history import History, Past
from .dataset import FEWEST_TASKS, Dataset

RECALLS = (0.85, 0.9, 0.95)
"""Candidates are compared by their mean saving at these, so that one fit serves every target."""
MARGIN = 2.0
"""Standard errors by which a simple rule must lead. Without a margin, noise picks one too often."""


def combine(
    data: Dataset,
    fit: np.ndarray,
    probe: Fitted | None,
    same_tasks: bool,
    cost: Cost,
    seed: int,
    simple_rules: bool = True,
) -> tuple[Scorer, ScoreTable]:
    """The scorer, and its scores, which are out of fold for the episodes in the mask `fit`.

    With `same_tasks`, later episodes come from the tasks of these, so the scorer may learn each task.
    With `simple_rules`, it ranks by a cap or an error count where that saves more.
    """
    assert data.text
    table, rounds, owner = data.table, data.rounds, data.cells[0]
    rows, ones = fit[owner], np.ones(len(table))
    totals = np.column_stack([ones, table.success, ones, table.tokens.sum(axis=1), table.rounds])
    success, tokens, turns = np.average(totals[fit], 0, data.weights[fit])[[1, 3, 4]].tolist()
    history, past = None, data.past
    if same_tasks and past is None:
        history, past = _history(data, totals * fit[:, None])
    signals = dict(zip(rounds.features, rounds.behaviour.T, strict=True))
    if probe and probe.scorer.probe and probe.scorer.layer is not None:
        signals["probe"] = probe.scorer.probe.logits(rounds.round, rounds.activations[probe.scorer.layer])
        signals["probe"][rows] = probe.logits
    so_far = table.tokens.cumsum(axis=1)[data.cells]
    inputs = Inputs(rounds.round, so_far, signals, data.text, None if past is None else past[owner])

    samples = data.groups if same_tasks else table.unit
    samples = samples if len(set(samples[fit])) >= FEWEST_TASKS else np.arange(len(table))
    fold = np.zeros(len(table), int)
    fold[fit] = folds_of(samples[fit], seed)
    targets = Targets(
        rows, fold[owner], rounds.failed, table.cost_after(cost)[data.cells], data.weights[owner]
    )
    combined, out_of_fold = fit_combined(inputs, targets, (min(max(success, 0.01), 0.99), tokens, turns))
    scores, _, priorities = combined.forecast(inputs)[0]
    scores[rows], priorities[rows] = out_of_fold.failure, out_of_fold.priority

    candidates: dict[Ranking, np.ndarray] = {
        "forecast": priorities,
        **(inputs.counts() if simple_rules else {}),
    }
    tables: dict[Ranking, ScoreTable] = {name: data.scored(scores, each) for name, each in candidates.items()}
    ranking = _choose({name: each.take(fit) for name, each in tables.items()}, data.weights[fit], cost)
    combined = combined.model_copy(update={"history": history, "ranking": ranking})
    stacked = {"layer": probe.scorer.layer, "probe": probe.scorer.probe} if probe else {}
    return Scorer(features=rounds.features, combined=combined, **stacked), tables[ranking]


def _history(data: Dataset, totals: np.ndarray) -> tuple[History, np.ndarray]:
    """From `[episodes, 5]` totals, which are 0 outside the fit part. Each episode's past lacks its group."""
    names, task = np.unique(data.table.task.astype(str), return_inverse=True)
    by_task, by_group = (
        np.column_stack([np.bincount(of, c) for c in totals.T]) for of in (task, data.groups)
    )
    history = History()
    for name, past in zip(names.tolist(), by_task.tolist(), strict=True):
        if past[0]:
            history.add(name, 0, Past(*past))
    return history, by_task[task] - by_group[data.groups]


def _choose(tables: dict[Ranking, ScoreTable], weights: np.ndarray, cost: Cost) -> Ranking:
    if len(tables) == 1 or not tables["forecast"].success.any():
        return "forecast"
    saved: dict[Ranking, np.ndarray] = {name: _saved(each, weights, cost) for name, each in tables.items()}
    best = max(saved, key=lambda name: saved[name].sum())
    leads = np.bincount(np.unique(tables[best].unit, return_inverse=True)[1], saved[best] - saved["forecast"])
    return best if leads.sum() > MARGIN * leads.std() * len(leads) ** 0.5 else "forecast"


def _saved(table: ScoreTable, weights: np.ndarray, cost: Cost) -> np.ndarray:
    """`[episodes]`: the tokens that the table's priorities save, as a mean over the `RECALLS`."""
    assert table.priorities is not None
    peaks = table.peaks(table.priorities)
    order = peaks.argsort()
    kept = weights[table.success][order].cumsum()
    thresholds = peaks[order][np.searchsorted(kept, np.multiply(RECALLS, kept[-1]))]
    avoided = np.mean([avoided_rounds(table.priorities > each, table) for each in thresholds], axis=0)
    return (avoided * table.costs(cost)).sum(axis=1) * weights
