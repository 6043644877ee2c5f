"""Fitting: a cascade from episodes that all ran to their end, or a predictor from a run with aborts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from ...calibration import Cascade, ScoreTable, calibrate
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


def fit_scoring(data: Dataset, fit: np.ndarray, scorer: ScorerKind | Literal["auto"], seed: int) -> Scoring:
    """`fit` is a mask over the episodes."""
    from ...probes.fitting import fit_all  # scikit-learn is slow to import, and applying a gate needs none

    fit_rows, fit_rounds = data.rounds_of(fit)
    fitted, by_layer = fit_all(fit_rounds, seed)

    def table(each: "Fitted") -> ScoreTable:
        scores = each.scorer.read(data.rounds)
        scores[fit_rows] = each.out_of_fold
        return data.scored(scores)

    kinds: list[ScorerKind] = [kind for kind in ("probe", "behaviour", "both", "auditor") if kind in fitted]
    if scorer == "auto":  # a judge costs compute, which its loss does not show
        free: list[ScorerKind] = [kind for kind in kinds if kind != "auditor"]
        scorer = min(free, key=lambda kind: fitted[kind].loss)
    elif scorer not in kinds:
        raise ValueError(f"the scorer `{scorer}` needs activations, and these episodes have none")
    return Scoring(
        data,
        scorer,
        {kind: fitted[kind].scorer for kind in kinds},
        {kind: table(fitted[kind]) for kind in kinds},
        {layer: table(each) for layer, each in by_layer.items()},
    )


Refit = tuple[Predictor, list[tuple[float, float]], int | None]


def refit(examples: Sequence[Example], settings: Settings) -> Refit:
    """Also gives each success's highest priority out of fold with its weight, and the best probe's layer."""
    data = dataset_of(examples)
    scorer = settings.scorer if data.rounds.activations else "auto"
    scoring = fit_scoring(data, np.ones(len(examples), dtype=bool), scorer, settings.seed)
    table, (failure, success) = scoring.tables[scoring.chosen], data.mean_rewards()
    priority = fit_priority(table, settings.cost, data.weights)
    predictor = Predictor(
        scorer=scoring.scorers[scoring.chosen],
        priority=priority,
        failure_reward=failure,
        success_reward=success,
        characters=data.characters,
        plain=data.plain,
    )
    peaks = table.peaks(priority(table.scores, table.tokens)).tolist(), data.weights[table.success].tolist()
    probe = scoring.scorers.get("probe")
    return predictor, list(zip(*peaks, strict=True)), probe.layer if probe else None
