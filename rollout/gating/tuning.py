"""Adjusts the priority of the scorer `combined` to what saves most, on out-of-fold scores.

The forecasts do not say how much the next turn will reveal, nor whether they beat a simple rule at all. Both
are found by replaying a few candidates on the episodes that were fitted on.
"""

from dataclasses import replace

import numpy as np

from ...calibration import ScoreTable
from ...calibration.replay import avoided_rounds
from ...calibration.types import Cost
from ...probes.combined import Combined, Ranking, simple_counts
from .dataset import Dataset

RECALLS = (0.85, 0.9, 0.95)
"""Candidates are compared at these recalls, so that one fit serves every target."""
FEWEST_SUCCESSES = 20
"""With fewer, a candidate that happens to spare them all would be picked, and would miss the recall."""

PATIENCES = {-0.5: 1, 0.0: 3, 1.0: 1, 2.75: 1}
"""The candidates for `Combined.patience`, each with its weight before any is replayed."""
SHARPNESS = 1.5
"""Each standard error of a candidate's lead adds this to the logarithm of its weight."""
MARGIN = 2.0
"""A simple rule must lead by this many standard errors. Without a margin, noise picks one too often."""


def tune(
    combined: Combined, table: ScoreTable, *, data: Dataset, fit: np.ndarray, cost: Cost
) -> tuple[Combined, ScoreTable]:
    """Return the scorer and its table with the patience, or the simple rule, that suits the mask `fit`."""
    if table.success[fit].sum() < FEWEST_SUCCESSES:
        return combined, table
    _, unit = np.unique(table.unit[fit], return_inverse=True)

    def saved_by_unit(candidate: ScoreTable) -> np.ndarray:
        return np.bincount(unit, _tokens_saved(candidate.take(fit), data.weights[fit], cost))

    # A weighted mean of the candidates follows noise far less than the best one of them would.
    saved = {patience: saved_by_unit(_with_patience(table, patience)) for patience in PATIENCES}
    leads = np.array([lead_in_errors(each, over=saved[0]) for each in saved.values()])
    weights = np.array(list(PATIENCES.values())) * np.exp(SHARPNESS * (leads - leads.max()))
    patience = round(float(np.average(list(PATIENCES), weights=weights)), 2)
    table = _with_patience(table, patience)

    rows = data.rows
    rules: dict[Ranking, ScoreTable] = {}
    for name, counts in simple_counts(tokens=rows.tokens, turn=rows.turn, errors=rows.text.errors).items():
        rules[name] = data.scored(table.scores[data.cells], counts)
    saved_by_rule = {name: saved_by_unit(rule) for name, rule in rules.items()}
    best = max(rules, key=lambda name: saved_by_rule[name].sum())
    if lead_in_errors(saved_by_rule[best], over=saved_by_unit(table)) > MARGIN:
        return combined.model_copy(update={"ranking": best}), rules[best]
    return combined.model_copy(update={"patience": patience}), table


def _with_patience(table: ScoreTable, patience: float) -> ScoreTable:
    assert table.priorities is not None and table.in_sample is not None
    discount = patience / table.turn_numbers
    return replace(table, priorities=table.priorities - discount, in_sample=table.in_sample - discount)


def lead_in_errors(values: np.ndarray, *, over: np.ndarray) -> float:
    """Return by how many standard errors the first sum is larger, from two values for each sample."""
    gaps = values - over
    return float(gaps.sum() / (np.linalg.norm(gaps) + 1e-9))


def _tokens_saved(table: ScoreTable, weights: np.ndarray, cost: Cost) -> np.ndarray:
    """Return the tokens that the table's priorities save on each episode, as a mean over the `RECALLS`."""
    assert table.priorities is not None
    highest = table.highest_by_success(table.priorities)
    order = highest.argsort()
    kept = weights[table.success][order].cumsum()
    thresholds = highest[order][np.searchsorted(kept, np.multiply(RECALLS, kept[-1]))]
    avoided = np.mean([avoided_rounds(table.priorities > each, table) for each in thresholds], axis=0)
    return (avoided * table.costs(cost)).sum(axis=1) * weights
