"""Fit and calibrate every scorer on a labelled collection, and replay each beside the simple stops."""

import math
from dataclasses import dataclass

from ..calibration import Cascade, Replay, calibrate
from ..calibration.baselines import counter_stop
from ..calibration.splits import split_episodes
from ..probes.fitting import fit_scorers
from ..rollout import Config
from ..rollout.metrics import Metrics
from .labelled import Labelled


@dataclass(frozen=True)
class Row:
    label: str
    heldout: Replay


@dataclass(frozen=True)
class Comparison:
    cascade: Cascade
    chosen: str
    rows: dict[str, Row]
    """By scorer, then `turn_cap` and `error_count`."""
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
        return metrics


def compare(data: Labelled, config: Config) -> Comparison:
    """The scorer is chosen on the fit part alone, so the calibration and the held-out figures stay honest."""
    settings, drawn = config.calibration, data.manifest.config["calibration"]["promise"]
    if settings.promise == "pool" and drawn != "pool":
        raise ValueError(
            "the promise `pool` needs tasks drawn independently: collect with calibration.promise=pool"
        )
    if config.probes.scorer in ("probe", "both") and not data.rounds.activations:
        raise ValueError(
            f"the scorer `{config.probes.scorer}` needs activations: collect in shadow mode, with no cascade"
        )
    split = split_episodes(
        data.table.unit, settings.promise, settings.calibrate_share, settings.test_share, config.seed
    )
    fit_rows, fit_rounds = data.rounds_of(split.fit)
    fitted = fit_scorers(fit_rounds, config.seed)
    chosen = (
        min(fitted, key=lambda kind: fitted[kind].loss)
        if config.probes.scorer == "auto"
        else config.probes.scorer
    )

    conditions = dict(data.manifest.conditions)
    if settings.promise == "new_tasks":
        del conditions["env.tasks"]
    provenance = {
        "conditions": conditions,
        "source": {"seed": data.manifest.config["seed"], "visits": data.visits},
    }

    cascades, rows = {}, {}
    for kind, fit in sorted(fitted.items(), key=lambda item: ("probe", "behaviour", "both").index(item[0])):
        layer = fit.scorer.layer
        activations = None if layer is None else data.rounds.activations[layer]
        scores = fit.scorer.score(data.rounds.round, data.rounds.behaviour, activations)
        scores[fit_rows] = fit.out_of_fold
        table = data.scored(scores)
        cascade = calibrate(table, settings.recall, settings.method, settings.promise, split=split)
        cascades[kind] = cascade.model_copy(
            update=provenance | {"scorer": fit.scorer.model_dump(mode="json")}
        )
        label = {"probe": f"probe on layer {layer}", "behaviour": "behaviour", "both": "probe and behaviour"}[
            kind
        ]
        rows[kind] = Row(label, cascade.replay(table.take(split.test)))

    turns, result = counter_stop(data.turns, data.table, split, settings.recall)
    label = "turn cap (too few successes)" if turns is None else f"turn cap of {turns}"
    rows["turn_cap"] = Row(label, result)
    errors, result = counter_stop(data.errors, data.table, split, settings.recall)
    label = "error count (too few successes)" if errors is None else f"stop at error {errors}"
    rows["error_count"] = Row(label, result)
    return Comparison(cascades[chosen], chosen, rows, len(set(data.table.task[split.test])))
