"""Fit scorers, choosing the layer and the regularisation by cross-validation grouped by task."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, log_expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from .scorer import STACK_FEATURES, RoundModels, Scorer, as_counts
from .types import Rounds, ScorerKind

FOLDS = 5
PROBE_REGULARISATION = (1e-3, 1e-2, 1e-1, 1.0)
HEAD_REGULARISATION = (0.03, 0.3, 3.0)
OWN_ROUNDS = 6
LEAST_OF_EACH_OUTCOME = 10
"""A round gets its own model only if it, and the rounds after it, have this many rows of each outcome."""


@dataclass(frozen=True, eq=False)
class Fitted:
    scorer: Scorer
    out_of_fold: np.ndarray
    """Each row's score from models that never saw its task."""
    loss: float
    """The log loss of those scores."""
    logits: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The same scores, as log-odds."""


@dataclass(frozen=True, eq=False)
class _Trial:
    inputs: np.ndarray
    regularisation: float
    logits: np.ndarray
    loss: float


def fit_scorers(rounds: Rounds, seed: int = 0) -> dict[ScorerKind, Fitted]:
    """The best scorer of each kind; without activations, only `behaviour`."""
    return fit_all(rounds, seed)[0]


def fit_all(rounds: Rounds, seed: int = 0) -> tuple[dict[ScorerKind, Fitted], dict[int, Fitted]]:
    """The best scorer of each kind, and the best probe of each layer."""
    fold = folds_of(rounds.task, seed)
    model = np.minimum(rounds.round, _model_count(rounds)) - 1
    weight = np.ones(len(model)) if rounds.weight is None else rounds.weight

    def train(inputs: np.ndarray, regularisation: float, rows: np.ndarray) -> RoundModels:
        parts = [rows & (model == index) for index in range(model.max(initial=0) + 1)]
        weights = [
            _logistic(inputs[part], rounds.failed[part], weight[part], regularisation) for part in parts
        ]
        return RoundModels(weights=weights, regularisation=regularisation)

    def trial(inputs: np.ndarray, regularisation: float) -> _Trial:
        logits = np.zeros(len(inputs))
        for held in (fold == index for index in np.unique(fold)):
            logits[held] = train(inputs, regularisation, ~held).logits(rounds.round[held], inputs[held])
        loss = -log_expit(np.where(rounds.failed, logits, -logits)) @ weight / max(1, weight.sum())
        return _Trial(inputs, regularisation, logits, float(loss))

    def best(inputs: np.ndarray, grid: tuple[float, ...]) -> _Trial:
        return min((trial(inputs, regularisation) for regularisation in grid), key=lambda t: t.loss)

    def final(chosen: _Trial) -> RoundModels:
        return train(chosen.inputs, chosen.regularisation, np.ones(len(model), dtype=bool))

    def fitted(chosen: _Trial, **parts: Any) -> Fitted:
        return Fitted(Scorer(**parts), expit(chosen.logits), chosen.loss, chosen.logits)

    # Many small fits: BLAS threads cost more than they give, and one thread repeats to the bit.
    with threadpool_limits(1):
        behaviour = best(rounds.behaviour, HEAD_REGULARISATION)
        found = [fitted(behaviour, features=rounds.features, head=final(behaviour))]
        trials = {layer: best(rows, PROBE_REGULARISATION) for layer, rows in rounds.activations.items()}
        by_layer = {layer: fitted(each, layer=layer, probe=final(each)) for layer, each in trials.items()}
        if trials:
            layer = min(trials, key=lambda layer: trials[layer].loss)
            # The probe's out-of-fold logit is stacked, since its raw inputs would drown the few features.
            both = best(np.column_stack([rounds.behaviour, trials[layer].logits]), HEAD_REGULARISATION)
            probe = by_layer[layer].scorer.probe
            found.append(by_layer[layer])
            found.append(fitted(both, layer=layer, probe=probe, features=rounds.features, head=final(both)))
        if rounds.auditor:
            auditor = best(rounds.auditor[1][:, np.newaxis], HEAD_REGULARISATION)
            found.append(fitted(auditor, auditor=rounds.auditor[0], probe=final(auditor)))
    return {fit.scorer.kind: fit for fit in found}, by_layer


def fit_stack(rounds: Rounds, layer: int, seed: int = 0) -> Fitted:
    """The published scorer: for each round a probe, and over its logit and four counts a second model.

    Both are logistic with C = 1. The scores are cross-fitted by task, with the probe's folds inside those.
    """
    features = tuple(name for name in STACK_FEATURES if name in rounds.features)
    counts = as_counts(rounds.behaviour[:, [rounds.features.index(name) for name in features]], features)
    states, model = rounds.activations[layer], np.minimum(rounds.round, OWN_ROUNDS + 1) - 1

    def train(inputs: np.ndarray, rows: np.ndarray) -> RoundModels:
        parts = [rows & (model == index) for index in range(model.max(initial=0) + 1)]
        weights = [_logistic(inputs[part], rounds.failed[part], np.ones(part.sum()), 1.0) for part in parts]
        return RoundModels(weights=weights, regularisation=1.0)

    def cross_fitted(rows: np.ndarray, logits_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        logits, fold = np.zeros(len(rows)), np.full(len(rows), -1)
        fold[rows] = folds_of(rounds.task[rows], seed)
        for held in (fold == index for index in np.unique(fold[rows])):
            logits[held] = logits_of(rows & ~held)[held]
        return logits

    def stack(rows: np.ndarray) -> tuple[RoundModels, RoundModels]:
        probed = cross_fitted(rows, lambda part: train(states, part).logits(rounds.round, states))
        return train(states, rows), train(np.column_stack([counts, probed]), rows)

    def stacked_logits(rows: np.ndarray) -> np.ndarray:
        probe, head = stack(rows)
        return head.logits(rounds.round, np.column_stack([counts, probe.logits(rounds.round, states)]))

    with threadpool_limits(1):
        logits = cross_fitted(everything := np.ones(len(model), dtype=bool), stacked_logits)
        probe, head = stack(everything)
    loss = -log_expit(np.where(rounds.failed, logits, -logits)).sum() / max(1, len(logits))
    scorer = Scorer(layer=layer, probe=probe, features=features, head=head, stack=True)
    return Fitted(scorer, expit(logits), float(loss), logits)


def folds_of(tasks: np.ndarray, seed: int) -> np.ndarray:
    names, task = np.unique(tasks, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(names))[task] % FOLDS


def _model_count(rounds: Rounds) -> int:
    def enough(rows: np.ndarray) -> bool:
        return np.bincount(rounds.failed[rows], minlength=2).min() >= LEAST_OF_EACH_OUTCOME

    count = 1
    while count <= OWN_ROUNDS and enough(rounds.round == count) and enough(rounds.round > count):
        count += 1
    return count


def _logistic(
    inputs: np.ndarray, failed: np.ndarray, weight: np.ndarray, regularisation: float
) -> list[float]:
    """L2 logistic regression on standardised inputs, with the standardisation folded into the weights."""
    if failed.all() or not failed.any():
        return [0.0] * inputs.shape[1] + [math.log((failed.sum() + 0.5) / ((~failed).sum() + 0.5))]
    scaler = StandardScaler()
    scaled = scaler.fit_transform(inputs.astype(np.float64))
    regression = LogisticRegression(C=regularisation, max_iter=2000).fit(scaled, failed, weight)
    weights = regression.coef_[0] / scaler.scale_
    return [*weights.tolist(), float(np.ravel(regression.intercept_)[0] - weights @ scaler.mean_)]
