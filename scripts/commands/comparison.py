"""Fit and calibrate every scorer on a labelled collection, and replay each beside the simple stops."""

import logging
import math
from dataclasses import dataclass

from ...calibration import Cascade, Replay
from ...calibration.baselines import counter_stop
from ...calibration.evaluation import LABELS
from ...calibration.replay import overhead_share
from ...calibration.splits import Split, split_episodes
from ...rollout import Config
from ...rollout.gating.fitting import Scoring, fit_scoring
from ...rollout.metrics.meter import Metrics
from ...rollout.storage.labelled import Labelled

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    label: str
    heldout: Replay
    overhead: float = 0.0
    """A judge's compute, as an estimated share of the policy's."""


@dataclass(frozen=True)
class Comparison:
    cascade: Cascade
    chosen: str
    rows: dict[str, Row]
    """By scorer, then `turn_cap`, `repeated_action` and `error_count`."""
    heldout_tasks: int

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
        if "auditor" in self.rows:
            metrics["heldout/auditor/overhead_estimated"] = self.rows["auditor"].overhead
        return metrics


def prepared(data: Labelled, config: Config) -> Labelled:
    """Refuse settings that the collection cannot serve, and add the judge's readings if there is one."""
    data.check_promise(config.calibration.promise)
    if config.probes.scorer in ("probe", "both") and not data.rounds.activations:
        raise ValueError(
            f"the scorer `{config.probes.scorer}` needs activations: collect in shadow mode, with no cascade"
        )
    if config.probes.auditor and not data.rounds.auditor:
        from .judging import with_auditor

        return with_auditor(data, config.probes.auditor, config)
    return data


def score_split(data: Labelled, split: Split, config: Config) -> Scoring:
    return fit_scoring(data, split.fit, config.probes.scorer, config.seed)


def compare(data: Labelled, config: Config) -> Comparison:
    data, settings = prepared(data, config), config.calibration
    split = split_episodes(
        data.table.unit, settings.promise, settings.calibrate_share, settings.test_share, config.seed
    )
    scoring = score_split(data, split, config)

    conditions = dict(data.manifest.conditions)
    if "model.dtype" not in conditions:
        log.warning(
            "This run does not record its dtype, revision or depths, so its cascade cannot check them"
        )
    if settings.promise == "new_tasks":
        del conditions["env.tasks"]
    provenance = {
        "conditions": conditions,
        "source": {"seed": data.manifest.config["seed"], "visits": data.visits},
    }

    cascades, rows = {}, {}
    for kind, table in scoring.tables.items():
        scorer, test = scoring.scorers[kind], table.take(split.test)
        terms = settings.recall, settings.method, settings.promise, settings.delta, settings.cost
        cascade = cascades[kind] = scoring.cascade(kind, split, *terms).model_copy(update=provenance)
        label = {"probe": f"probe on layer {scorer.layer}", "both": "probe and behaviour"}.get(kind, kind)
        overhead = 0.0
        if kind == "auditor" and data.auditor_tokens is not None:
            overhead = overhead_share(
                cascade.flags(test.scores, test.tokens), data.auditor_tokens[split.test], test
            )
        rows[kind] = Row(label, cascade.replay(test), overhead)

    for name, counts, form in (
        ("turn_cap", data.turns, "turn cap of {}"),
        ("repeated_action", data.repeats, "stop at repeat {}"),
        ("error_count", data.errors, "stop at error {}"),
    ):
        limit, result = counter_stop(counts, data.table, split, settings.recall)
        rows[name] = Row(
            f"{LABELS[name]} (too few successes)" if limit is None else form.format(limit), result
        )
    return Comparison(cascades[scoring.chosen], scoring.chosen, rows, len(set(data.table.task[split.test])))
