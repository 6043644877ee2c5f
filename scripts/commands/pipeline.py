"""What `doomcut collect` and `doomcut run` do."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ...rollout import Collector, Config
from ...rollout.metrics.meter import Metrics
from ...rollout.metrics.tracking import Tracker
from ...rollout.storage.labelled import Labelled, read_labelled
from ...rollout.storage.runs import LABELLED, Manifest, RunStore
from ...rollout.types import Mode
from ..report.advice import Advice
from ..report.page import read_subject, undecided, write_report
from ..report.scorecard import scorecard
from . import evaluating
from .collecting import collect_into
from .comparison import Comparison, compare, prepared

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    mode: Mode
    summary: Metrics
    wandb_location: str | None
    comparison: Comparison | None = None
    advice: Advice | None = None


def collect(config: Config, out: Path, cascade: Path | None = None, resume: bool = False) -> Outcome:
    collector = Collector(config, cascade)
    used = collector.cascade
    manifest = _manifest(collector, collector.config, "collect", collector.mode, used and used.digest)
    if used and used.note:
        log.warning("%s", used.note)
    if used and used.source.get("seed") == config.seed:
        log.warning(
            "With seed=%d, the first %d episodes repeat those that the cascade learnt from. "
            "That suits a paired comparison; for fresh episodes, set another seed.",
            config.seed,
            min(config.episodes, used.source["visits"]),
        )
    with RunStore(out, manifest, resume) as store, _started(collector), Tracker(out, config) as tracker:
        if used:
            used.save(out / "cascade.json")
            tracker.log_cascade(out / "cascade.json")
        summary = collect_into(store, collector, range(config.episodes), tracker)
        return Outcome(collector.mode, summary, tracker.location)


def run(config: Config, out: Path, resume: bool = False) -> Outcome:
    """Collect without aborts, fit, calibrate, and collect again under the cascade."""
    mode = config.gate.mode or "abort"
    collector = Collector(
        config.model_copy(update={"gate": config.gate.model_copy(update={"mode": "shadow"})})
    )
    with (
        RunStore(out, _manifest(collector, config, "gated", mode), resume) as store,
        RunStore(
            out / LABELLED, _manifest(collector, collector.config, LABELLED, "shadow"), resume
        ) as labelled_store,
        _started(collector),
        Tracker(out, config) as tracker,
    ):
        labelled = store.manifest.labelled_visits
        collect_into(labelled_store, collector, labelled, tracker, prefix=f"{LABELLED}/")
        if (data := read_labelled(labelled_store.folder)).mark_too_high:
            raise ValueError(
                "no cascade can be made, so the collection with aborts was not begun. "
                f"{data.about_the_mark()}"
            )
        log.info("Fitting the models that predict failure, and calibrating their thresholds")
        comparison = compare(data := prepared(data, config), config)
        comparison.cascade.save(out / "cascade.json")
        tracker.log_cascade(out / "cascade.json")
        if comparison.cascade.note:
            log.warning("%s", comparison.cascade.note)
        collector.set_gate(comparison.cascade, mode)
        visits = range(labelled.stop, labelled.stop + config.episodes)
        summary = collect_into(store, collector, visits, tracker, extra=comparison.metrics())
        collector.close()  # the report needs no GPU
        return Outcome(mode, summary, tracker.location, comparison, _report(data, config, out, tracker))


def _report(data: Labelled, config: Config, out: Path, tracker: Tracker) -> Advice:
    log.info("Evaluating over %d splits, for the report", config.calibration.splits)
    plots = {}
    try:
        evaluation = evaluating.evaluate_run(data, config, config.calibration.splits)
    except ValueError as error:
        subject = undecided(out, error)
    else:
        plots = evaluating.write_evaluation(evaluation, out / evaluating.FOLDER)
        subject = read_subject(out)
    write_report(scorecard([out]), out / "report.html", [subject])
    tracker.log_report(out / "report.html", plots)
    return subject.advice


def _manifest(
    collector: Collector, config: Config, phase: str, mode: Mode, cascade: str | None = None
) -> Manifest:
    settings = config.model_dump(mode="json")
    return Manifest(phase=phase, mode=mode, cascade=cascade, conditions=collector.conditions, config=settings)


def _started(collector: Collector) -> Collector:
    workers = collector.config.workers
    log.info(
        "Starting %s (workers: %d, each running %d episodes at a time)",
        collector.config.model.name,
        workers.count,
        workers.slots,
    )
    return collector
