"""Scores episodes with the gate's scorer, by text alone and with each way of reading hidden states."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from doomcut.probes.rows import FOLDS, running_totals
from doomcut.rollout.gating.dataset import Dataset
from doomcut.rollout.gating.fitting import fit_probes, fit_scorer

from .reading import States

TEXT = "Text alone"
FEW_DIMENSIONS = 16
PENALTIES = np.geomspace(10, 100_000, 9)


def scores_by_variant(data: Dataset, states: States, fit: np.ndarray) -> dict[str, np.ndarray]:
    """Return each variant's chance of failure for every row, from scorers fitted on the episodes in `fit`."""
    rows = data.rows
    fit_rows = fit[rows.episode]
    failed = 1 - data.credits[rows.episode]

    def scored(chosen: Dataset) -> np.ndarray:
        fitted = fit_scorer(chosen, fit, same_tasks=True, simple_rules=False)
        return fitted.table.scores[data.cells]

    def with_probe(layers: np.ndarray, targets: np.ndarray = failed) -> np.ndarray:
        probes = [_probe(layer, targets, fit_rows, data.groups[rows.episode]) for layer in layers]
        best = min(probes, key=lambda outputs: np.square(outputs - failed)[fit_rows].mean())
        return scored(data.with_signal("state", best))

    tapped = replace(data, rows=replace(rows, activations=dict(enumerate(states.after_reply, start=1))))
    own_probe = min(fit_probes(tapped, fit_rows, seed=0), key=lambda probe: probe.loss)
    late = states.after_observation
    means = np.array([running_totals(layer, rows.text.first_row) / rows.turn[:, None] for layer in late])
    reduced = np.array([_few_dimensions(layer, fit_rows) for layer in late])
    late_scores = with_probe(late)
    has_next_turn = np.append(rows.episode[1:] == rows.episode[:-1], False)
    next_forecasts = np.where(has_next_turn, np.roll(late_scores, -1), failed)
    return {
        TEXT: scored(data),
        "The gate's probe, after the reply": scored(data.with_signal("state", own_probe.outputs)),
        "After the observation": late_scores,
        "That, as a mean over turns": with_probe(means),
        f"That, in {FEW_DIMENSIONS} dimensions": with_probe(reduced),
        "That, fitted to the next turn's forecast": with_probe(late, next_forecasts),
    }


def _few_dimensions(states: np.ndarray, fit_rows: np.ndarray) -> np.ndarray:
    dimensions = min(FEW_DIMENSIONS, *states[fit_rows].shape)
    return PCA(dimensions, random_state=0).fit(states[fit_rows]).transform(states)


def _probe(states: np.ndarray, targets: np.ndarray, fit_rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a ridge regression's outputs, which are out of fold on the rows that it is fitted on.

    Unlike the gate's own probe, it uses every row, and searches for its penalty.
    """
    inputs = StandardScaler().fit(states[fit_rows]).transform(states)
    known = (inputs[fit_rows], targets[fit_rows])
    folds = list(GroupKFold(FOLDS).split(*known, groups[fit_rows]))
    search: Any = RidgeCV(PENALTIES, cv=folds, scoring="neg_mean_squared_error").fit(*known)
    outputs = search.predict(inputs)
    outputs[fit_rows] = cross_val_predict(Ridge(search.alpha_), *known, cv=folds)
    return outputs
