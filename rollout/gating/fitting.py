"""Fits every scorer on episodes that all ran to their end, and makes a cascade of one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from ...calibration import Cascade, ScoreTable, calibrate
from ...calibration.splits import Split
from ...calibration.types import Cost, Method, Promise
from ...probes import Scorer, ScorerKind
from .dataset import Dataset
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
) -> Scoring:
    """`fit` is a mask over the episodes. `auto` chooses among `probe`, `behaviour` and `both`."""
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
        scorers[scorer], tables[scorer] = combine(data, fit, probe, promise == "pool", cost, seed)
    if (chosen := best if scorer == "auto" else scorer) not in scorers:
        raise ValueError(f"the scorer `{scorer}` needs activations, and these episodes have none")
    return Scoring(data, chosen, scorers, tables, {layer: table(each) for layer, each in by_layer.items()})


def scorer_for(data: Dataset, settings: Settings) -> ScorerKind | Literal["auto"]:
    """A gate's `auto` is `combined`, wherever there is text to read."""
    if settings.scorer in ("auto", "combined"):
        return "combined" if data.text else "auto"
    return settings.scorer
