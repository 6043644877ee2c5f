"""Fit and calibrate every scorer on a labelled collection, and replay each beside the simple rules."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from ...calibration import Cascade, Replay
from ...calibration.baselines import calibrate_limit, reaches_limit
from ...calibration.evaluation import LABELS
from ...calibration.replay import avoided_rounds, overhead_share, replay
from ...calibration.splits import Split, split_episodes, split_samples
from ...rollout import Config
from ...rollout.gating.dataset import messages_of
from ...rollout.gating.fitting import Scoring, fit_scoring
from ...rollout.metrics.meter import Metrics
from ...rollout.storage.labelled import Labelled
from ..report.words import scorer_label
from .training_judge import Recipe, with_judge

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
    """By scorer, then by simple rule."""
    heldout_tasks: int
    new_tasks: bool = True
    """Whether the held-out episodes are of tasks that no scorer was fitted on."""
    layer: int | None = None
    """The one that the probe reads."""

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
    if config.probes.scorer in ("probe", "both", "stack") and not data.rounds.activations:
        raise ValueError(
            f"the scorer `{config.probes.scorer}` needs activations: collect in shadow mode, with no cascade"
        )
    return data


def samples_of(data: Labelled, config: Config) -> np.ndarray | None:
    """Only `combined` learns the tasks of a pool. The others are tested on tasks that are new to them."""
    learns = config.probes.scorer == "combined" and config.calibration.promise == "pool"
    return data.groups if learns else None


def score_split(data: Labelled, split: Split, config: Config) -> Scoring:
    settings, scorer = config.calibration, config.probes.scorer
    if settings.method == "paper" and scorer in ("auto", "stack") and data.rounds.activations:
        # As published, it is cross-fitted over the calibration part too.
        return fit_scoring(data, ~np.isin(data.table.unit, data.table.unit[split.test]), "stack", config.seed)
    return fit_scoring(data, split.fit, scorer, config.seed, settings.promise, settings.cost)


def judge_split(data: Labelled, split: Split, judge: Recipe, seed: int) -> Labelled:
    messages = [messages_of(each.first_observation, each.steps) for each in data.episodes]
    judged = with_judge(data, messages, split.fit, judge, seed)
    return replace(judged.data, auditor_tokens=judged.cost)


def compare(data: Labelled, config: Config, judge: Recipe | None = None) -> Comparison:
    data, settings = prepared(data, config), config.calibration
    shares, samples = (settings.calibrate_share, settings.test_share, config.seed), samples_of(data, config)
    by_unit = split_episodes(data.table.unit, settings.promise, *shares)
    split = by_unit if samples is None else split_samples(samples, *shares)
    if judge:
        data = judge_split(data, split, judge, config.seed)
        scoring = fit_scoring(data, split.fit, "auditor", config.seed)
    else:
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
        test = table.take(split.test)
        terms = settings.recall, settings.method, settings.promise, settings.delta, settings.cost
        cascade = cascades[kind] = scoring.cascade(kind, split, *terms).model_copy(update=provenance)
        overhead = 0.0
        if kind == "auditor" and data.auditor_tokens is not None:
            overhead = overhead_share(
                avoided_rounds(cascade.flags_in(test), test), data.auditor_tokens[split.test], test
            )
        rows[kind] = Row(scorer_label(kind), cascade.replay(test), overhead)

    counters = data.counters()
    for name, form in (
        ("token_cap", "token cap of {}"),
        ("turn_cap", "turn cap of {}"),
        ("repeated_action", "repeat limit of {}"),
        ("error_count", "error limit of {}"),
    ):
        limit = calibrate_limit(counters[name], data.table, split, settings.recall)
        result = replay(reaches_limit(counters[name][split.test], limit), data.table.take(split.test))
        rows[name] = Row(
            f"{LABELS[name]} (too few successes)" if limit is None else form.format(limit), result
        )
    tasks = len(set(data.table.task[split.test]))
    cascade = cascades[scoring.chosen]
    if (cascade.successes_needed or data.table.success.all()) and (hint := data.about_the_mark()):
        cascade = cascade.model_copy(update={"note": f"{cascade.note} {hint}.".strip()})
    layer = scoring.scorers["probe"].layer if "probe" in scoring.scorers else None
    return Comparison(cascade, scoring.chosen, rows, tasks, samples is None, layer)
