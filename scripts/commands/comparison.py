"""Calibrates a cascade on a source, and replays it on held-out episodes beside the simple rules."""

import math
from dataclasses import dataclass

from ...calibration import Cascade, Replay
from ...calibration.baselines import calibrate_limit, reaches_limit
from ...calibration.evaluation import SIMPLE_STOPS
from ...calibration.replay import avoided_rounds, overhead_share, replay
from ...calibration.splits import split_samples
from ...rollout.gating.fitting import fit_cascade
from ...rollout.gating.policy import scorer_of
from ...rollout.gating.types import Metrics
from ..report.words import scorer_label
from .sources import Source
from .training_judge import Recipe, with_judge


@dataclass(frozen=True)
class Row:
    label: str
    heldout: Replay


@dataclass(frozen=True)
class Comparison:
    cascade: Cascade
    chosen: str
    """The name of the cascade's scorer."""
    rows: dict[str, Row]
    """Each scorer's result, and then each simple rule's."""
    heldout_tasks: int
    layer: int | None
    """The layer of the hidden state that the cascade reads."""
    overhead: float
    """A judge's compute, as an estimated share of the policy's."""

    def metrics(self) -> Metrics:
        chosen = self.rows[self.chosen].heldout
        metrics: Metrics = {
            "calibration/recall_target": self.cascade.recall,
            "calibration/successes_needed": self.cascade.successes_needed,
            "heldout/episodes": chosen.episodes,
            "heldout/tasks": self.heldout_tasks,
        }
        results = {"heldout": chosen} | {f"heldout/{name}": row.heldout for name, row in self.rows.items()}
        for prefix, result in results.items():
            metrics[f"{prefix}/recall"] = None if math.isnan(result.recall) else result.recall
            metrics[f"{prefix}/recall_low"], metrics[f"{prefix}/recall_high"] = result.recall_interval
            metrics[f"{prefix}/saved_fraction"] = result.saved_fraction if result.episodes else None
            metrics[f"{prefix}/saved_total_fraction"] = (
                result.saved_total_fraction if result.episodes else None
            )
        return metrics


def calibrate_source(source: Source, judge: Recipe | None = None) -> Comparison:
    """With a job's default shares, this makes the cascade that `Gate.fit` makes."""
    job = source.job
    data = source.data
    split = split_samples(
        source.samples,
        calibrate_share=job.calibrate_share or 0.5,
        test_share=job.test_share or 0,
        seed=job.seed,
    )
    test = data.table.take(split.test)
    judged = with_judge(source, split.fit, judge) if judge else None

    cascades = {}
    flags = {}
    for scorer in source.scorers():
        cascades[scorer], fitted = fit_cascade(
            judged.data if judged else data,
            split,
            job.settings(scorer),
            method=job.method,
            promise=job.promise,
        )
        flags[scorer] = cascades[scorer].flags_in(fitted.table.take(split.test))
    rows = {scorer: Row(scorer_label(scorer), replay(flags[scorer], test)) for scorer in flags}
    for rule, counts in data.counters().items():
        limit = calibrate_limit(counts, data.table, split, job.recall)
        label = SIMPLE_STOPS[rule] + (" (too few successes)" if limit is None else f" of {limit}")
        rows[rule] = Row(label, replay(reaches_limit(counts[split.test], limit), test))

    chosen = source.scorers()[0]
    cascade = cascades[chosen].model_copy(update=source.provenance)
    if source.reward_hint and (cascade.successes_needed or data.table.success.all()):
        cascade = cascade.model_copy(update={"note": f"{cascade.note} {source.reward_hint}.".strip()})
    overhead = 0.0
    if judged:
        overhead = overhead_share(avoided_rounds(flags[chosen], test), judged.cost[split.test], test)
    return Comparison(
        cascade=cascade,
        chosen=chosen,
        rows=rows,
        heldout_tasks=len(set(test.task)),
        layer=scorer_of(cascade).layer,
        overhead=overhead,
    )
