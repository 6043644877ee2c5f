"""What `doomcut collect` and `doomcut run` do."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from ...calibration import Cascade
from ...rollout import Collector, Config
from ...rollout.config.secrets import cascade_without_secrets
from ...rollout.gating.types import Metrics, Mode
from ...rollout.metrics.tracking import Tracker
from ...rollout.storage.runs import LABELLED, Manifest, RunStore
from ..report.answers import Answer
from ..report.files import FOLDER, write_evaluation
from ..report.page import write_report
from ..report.scorecard import scorecard
from .collecting import collect_into
from .comparison import Comparison, calibrate_source
from .sources import Source, read_run
from .subjects import ask_run, run_subject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What the command prints when it ends."""

    mode: Mode
    summary: Metrics
    wandb_location: str | None
    comparison: Comparison | None = None
    answer: Answer | None = None


def collect(config: Config, out: Path, cascade: Path | None = None, resume: bool = False) -> Outcome:
    collector = Collector(config, cascade)
    used = collector.cascade
    digest = used.digest if used else None
    manifest = _manifest(collector, collector.config, phase="collect", mode=collector.mode, cascade=digest)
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
    shadow = config.gate.model_copy(update={"mode": "shadow"})
    collector = Collector(config.model_copy(update={"gate": shadow}))
    manifest = _manifest(collector, config, phase="gated", mode=mode)
    labelled_manifest = _manifest(collector, collector.config, phase=LABELLED, mode="shadow")
    with (
        RunStore(out, manifest, resume) as store,
        RunStore(out / LABELLED, labelled_manifest, resume) as labelled_store,
        _started(collector),
        Tracker(out, config) as tracker,
    ):
        labelled = store.manifest.labelled_visits
        collect_into(labelled_store, collector, labelled, tracker, prefix=f"{LABELLED}/")
        source = read_run(labelled_store.folder, config)
        if source.reward_hint and not source.data.table.success.any():
            raise ValueError(
                f"no cascade can be made, so the collection with aborts was not begun. {source.reward_hint}"
            )
        cascade, comparison, heldout = _cascade_for(source, out)
        tracker.log_cascade(out / "cascade.json")
        if cascade.note:
            log.warning("%s", cascade.note)
        collector.set_gate(cascade, mode)
        visits = range(labelled.stop, labelled.stop + config.episodes)
        summary = collect_into(store, collector, visits, tracker, extra=heldout)
        collector.close()  # The report needs no GPU.
        answer = _report(source, config.calibration.splits, out, tracker)
        return Outcome(mode, summary, tracker.location, comparison=comparison, answer=answer)


def _cascade_for(source: Source, out: Path) -> tuple[Cascade, Comparison | None, Metrics]:
    """Calibrate and save the run's cascade. Return it with its comparison and its held-out figures."""
    log.info("Fitting the models that predict failure, and calibrating their thresholds")
    comparison = calibrate_source(source)
    has_begun = any(out.glob("episodes/*.parquet")) and (out / "cascade.json").exists()
    if not has_begun:
        comparison.cascade.save(out / "cascade.json")
    cascade = cascade_without_secrets(Cascade.load(out / "cascade.json"))
    if cascade.original_digest:  # an earlier release left keys in the file, which is about to go to W&B
        cascade.save(out / "cascade.json")
    if cascade.digest == comparison.cascade.digest:
        return cascade, comparison, comparison.metrics()
    # Another version of doomcut began this collection, and all its episodes must meet the same cascade.
    log.info("Going on under the stored cascade, which differs from the one that would be made now")
    summary = json.loads((out / "summary.json").read_bytes()) if (out / "summary.json").exists() else {}
    heldout = {key: value for key, value in summary.items() if key.startswith(("calibration/", "heldout/"))}
    return cascade, None, heldout


def _report(source: Source, splits: int, out: Path, tracker: Tracker) -> Answer:
    plots = {}
    try:
        findings = ask_run(source, out, splits)
    except ValueError as error:
        subject = run_subject(out, error)
    else:
        plots = write_evaluation(findings.evaluation, findings.question, out / FOLDER)
        subject = run_subject(out, findings)
    write_report(scorecard([out]), out / "report.html", [subject])
    tracker.log_report(out / "report.html", plots)
    return subject.answer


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
