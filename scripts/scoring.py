"""Fit every scorer on one split's fit part, and score a whole labelled collection with each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..calibration import ScoreTable
from ..calibration.splits import Split
from ..probes import Scorer, ScorerKind
from ..rollout import Config
from ..rollout.storage.labelled import Labelled

if TYPE_CHECKING:
    from ..probes.fitting import Fitted


@dataclass(frozen=True, eq=False)
class Scoring:
    chosen: ScorerKind
    """On the fit part alone, so that the calibration and the held-out figures stay honest."""
    scorers: dict[ScorerKind, Scorer]
    tables: dict[ScorerKind, ScoreTable]
    """The fit part's scores are out of fold."""
    layers: dict[int, ScoreTable]
    """Under each layer's best probe."""


def prepared(data: Labelled, config: Config) -> Labelled:
    """Refuse settings that the collection cannot serve, and add the auditor's readings if there is one."""
    data.check_promise(config.calibration.promise)
    if config.probes.scorer in ("probe", "both") and not data.rounds.activations:
        raise ValueError(
            f"the scorer `{config.probes.scorer}` needs activations: collect in shadow mode, with no cascade"
        )
    if config.probes.auditor and not data.rounds.auditor:
        from .commands.judging import with_auditor

        return with_auditor(data, config.probes.auditor, config)
    return data


def score_split(data: Labelled, split: Split, config: Config) -> Scoring:
    from ..probes.fitting import fit_all  # scikit-learn is slow to import, and `collect` fits nothing

    fit_rows, fit_rounds = data.rounds_of(split.fit)
    fitted, by_layer = fit_all(fit_rounds, config.seed)

    def table(fit: "Fitted") -> ScoreTable:
        rounds, inputs = data.rounds, None
        if fit.scorer.layer is not None:
            inputs = rounds.activations[fit.scorer.layer]
        elif fit.scorer.auditor and rounds.auditor:
            inputs = rounds.auditor[1][:, np.newaxis]
        scores = fit.scorer.score(rounds.round, rounds.behaviour, inputs)
        scores[fit_rows] = fit.out_of_fold
        return data.scored(scores)

    kinds: list[ScorerKind] = [kind for kind in ("probe", "behaviour", "both", "auditor") if kind in fitted]
    chosen = config.probes.scorer
    if chosen == "auto":  # an auditor costs compute, which its loss does not show
        free: list[ScorerKind] = [kind for kind in kinds if kind != "auditor"]
        chosen = min(free, key=lambda kind: fitted[kind].loss)
    return Scoring(
        chosen,
        {kind: fitted[kind].scorer for kind in kinds},
        {kind: table(fitted[kind]) for kind in kinds},
        {layer: table(fit) for layer, fit in by_layer.items()},
    )
