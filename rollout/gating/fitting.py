"""Fitting: a cascade from episodes that all ran to their end, or a predictor from a run with aborts."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from ...calibration import Cascade, ScoreTable, calibrate
from ...calibration.methods.gradual import best_ramp
from ...calibration.priority import fit_priority
from ...calibration.splits import Split
from ...calibration.types import Cost, Method, Promise
from ...probes import Scorer, ScorerKind
from .dataset import Dataset, Example, dataset_of
from .predictor import Predictor
from .settings import Settings

if TYPE_CHECKING:
    from ...probes.fitting import Fitted


@dataclass(frozen=True, eq=False)
class Scoring:
    """Every scorer, fitted on one part of a data set, with its scores for the whole."""

    data: Dataset
    chosen: ScorerKind
    """On the fit part alone, so that the calibration and the held-out figures stay honest."""
    scorers: dict[ScorerKind, Scorer]
    tables: dict[ScorerKind, ScoreTable]
    """The fit part's scores are out of fold."""
    layers: dict[int, ScoreTable]
    """Under each layer's best probe."""

    def cascade(
        self,
        kind: ScorerKind,
        split: Split,
        recall: float,
        method: Method,
        promise: Promise,
        delta: float,
        cost: Cost,
    ) -> Cascade:
        cascade = calibrate(self.tables[kind], recall, method, promise, delta=delta, cost=cost, split=split)
        fitted = {"scorer": self.scorers[kind].model_dump(mode="json"), "rewards": self.data.mean_rewards()}
        return cascade.model_copy(update=fitted)


def fit_scoring(
    data: Dataset,
    fit: np.ndarray,
    scorer: ScorerKind | Literal["auto"],
    seed: int,
    promise: Promise = "new_tasks",
    cost: Cost = "generated",
    simple_rules: bool = True,
) -> Scoring:
    """`fit` is a mask over the episodes. `auto` chooses among `probe`, `behaviour` and `both`.

    With `simple_rules`, `combined` ranks by a cap or an error count where that saves more.
    """
    # scikit-learn is slow to import, and applying a gate needs none
    from ...probes.fitting import fit_all, fit_stack
    from .combining import combine

    fit_rows, fit_rounds = data.rounds_of(fit)
    if scorer == "combined" and not fit_rows.any():
        scorer = "auto"
    alone = scorer == "combined" and not fit_rounds.activations and not fit_rounds.auditor
    fitted, by_layer = ({}, {}) if alone else fit_all(fit_rounds, seed)

    def table(each: "Fitted") -> ScoreTable:
        scores = each.scorer.read(data.rounds)
        scores[fit_rows] = each.out_of_fold
        return data.scored(scores)

    free: list[ScorerKind] = [kind for kind in ("probe", "behaviour", "both") if kind in fitted]
    best = min(free, key=lambda kind: fitted[kind].loss, default="behaviour")
    if scorer == "stack" and by_layer:
        fitted["stack"] = fit_stack(fit_rounds, min(by_layer, key=lambda layer: by_layer[layer].loss), seed)
    kinds: list[ScorerKind] = [*free, *(kind for kind in fitted if kind not in free)]
    scorers: dict[ScorerKind, Scorer] = {kind: fitted[kind].scorer for kind in kinds}
    tables: dict[ScorerKind, ScoreTable] = {kind: table(fitted[kind]) for kind in kinds}
    if scorer == "combined":
        probe = None if best == "behaviour" else fitted["probe"]
        scorers[scorer], tables[scorer] = combine(
            data, fit, probe, promise == "pool", cost, seed, simple_rules
        )
    if (chosen := best if scorer == "auto" else scorer) not in scorers:
        raise ValueError(f"the scorer `{scorer}` needs activations, and these episodes have none")
    return Scoring(data, chosen, scorers, tables, {layer: table(each) for layer, each in by_layer.items()})


def scorer_for(data: Dataset, settings: Settings) -> ScorerKind | Literal["auto"]:
    """A gate's `auto` is `combined`, wherever there is text to read."""
    if settings.scorer in ("auto", "combined"):
        return "combined" if data.text else "auto"
    return settings.scorer


Refit = tuple[Predictor, list[tuple[float, float]], int | None]


def refit(examples: Sequence[Example], settings: Settings) -> Refit:
    """Also gives each success's highest priority out of fold with its weight, and the best probe's layer."""
    data = dataset_of(examples)
    scorer = scorer_for(data, settings)
    scorer = scorer if data.rounds.activations or scorer == "combined" else "auto"
    gradual, everything = settings.stopping == "gradual", np.ones(len(examples), bool)
    by_count = not (gradual or settings.stop_successes)
    scoring = fit_scoring(data, everything, scorer, settings.seed, "pool", settings.cost, by_count)
    table, (failure, success) = scoring.tables[scoring.chosen], data.mean_rewards()
    priority, values = None, table.priorities
    if values is None:
        priority = fit_priority(table, settings.cost, data.weights)
        values = priority(table.scores, table.tokens)
    rate = float(np.clip(np.average(table.success, weights=data.weights), 0.01, 0.99))
    first_costs = values[:, 0] + np.log(1 - table.scores[:, 0] + 1e-12)
    predictor = Predictor(
        scorer=scoring.scorers[scoring.chosen],
        priority=priority,
        failure_reward=failure,
        success_reward=success,
        characters=data.characters,
        plain=data.plain,
        spreads=data.reward_spreads(),
        usual=(rate, float(np.nan_to_num(np.ma.masked_invalid(first_costs).mean()))),
        ramp=0.0 if gradual else None,
        two_sided=settings.stop_successes,
    )
    values = values + predictor.adjustment(table.scores)
    if gradual:
        ramp = _ramp(predictor, replace(table, priorities=values), data.weights, settings)
        predictor = predictor.model_copy(update={"ramp": ramp})
    peaks = table.peaks(values).tolist(), data.weights[table.success].tolist()
    probe = scoring.scorers.get("probe")
    return predictor, list(zip(*peaks, strict=True)), probe.layer if probe else None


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
