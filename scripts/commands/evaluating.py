"""Evaluates a source over many splits, and gives each episode the verdict of a gate that never saw it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from rich.progress import track

from ...calibration import ScoreTable
from ...calibration.evaluation import Evaluation, Result
from ...calibration.published import evaluate_published
from ...calibration.splits import Split, rotation
from ...calibration.trials import Scored, evaluate
from ...calibration.types import Method
from ...probes import ScorerKind
from ...rollout.gating.dataset import Dataset, dataset_of
from ...rollout.gating.fitting import FittedScorer, cause_of, fit_cascade, fit_on_split, fit_scorer, replay
from ...rollout.gating.policy import Policy
from ..console import messages
from ..report.stories import Record, Verdict
from .sources import Job, Source
from .training_judge import Recipe, with_judge


def evaluate_source(
    source: Source,
    splits: int,
    judge: Recipe | None = None,
    watch: Callable[[Split, ScoreTable], None] | None = None,
) -> Evaluation:
    """Fit every scorer afresh in each split. The job's own is `default`, and `watch` sees its scores."""
    job = source.job
    if source.reward_hint and not source.data.table.success.any():
        raise ValueError(source.reward_hint)
    chosen, *others = source.scorers()

    def fit(data: Dataset, split: Split, scorer: ScorerKind, method: Method = "expected") -> FittedScorer:
        return fit_on_split(data, split, job.settings(scorer), method=method, promise=job.promise)

    def score(split: Split) -> Scored:
        default = fit(source.data, split, chosen)
        scored = Scored(
            tables={"default": default.table},
            ranked={f"layer {layer}": table for layer, table in default.probe_tables.items()},
        )
        scored.for_certified["default"] = fit(source.data, split, chosen, "certified").table
        if watch:
            watch(split, scored.for_certified["default"] if job.method == "certified" else default.table)
        rivals: dict[str, tuple[Dataset, ScorerKind]] = {scorer: (source.data, scorer) for scorer in others}
        if judge:
            judged = with_judge(source, split.fit, judge)
            rivals["judge"] = (judged.data, chosen)
            scored.overheads["judge"] = judged.cost
        for name, (data, scorer) in rivals.items():
            scored.tables[name] = fit(data, split, scorer).table
            if job.method == "certified":
                scored.for_certified[name] = fit(data, split, scorer, "certified").table
        return scored

    found = evaluate_table(
        source.data.table, job, splits, score=score, counters=source.data.counters(), samples=source.samples
    )
    unit = "characters" if source.data.characters else "tokens"
    return found.model_copy(update={"unit": unit, "notes": source.notes})


def evaluate_table(
    table: ScoreTable,
    job: Job,
    splits: int,
    score: Callable[[Split], Scored] | None = None,
    counters: dict[str, np.ndarray] | None = None,
    samples: np.ndarray | None = None,
) -> Evaluation:
    """Run the trials for a job. A user's table of scores needs none of the last three arguments."""
    found = evaluate(
        table,
        splits,
        job.promise,
        cost=job.cost,
        delta=job.delta,
        test_share=0.25 if job.test_share is None else job.test_share,
        calibrate_share=job.calibrate_share,
        seed=job.seed,
        score=score,
        counters=counters,
        track=_show_progress,
        samples=samples,
    )
    return found.model_copy(update={"method": job.method, "audit_probability": job.audit_probability})


def _show_progress(splits: range) -> Iterable[int]:
    return track(splits, "Evaluating", console=messages, disable=not messages.is_terminal)


def as_published(source: Source, splits: int) -> list[Result]:
    """Evaluate the published method whole, with its own scorer, which needs activations."""
    if not source.data.rows.activations:
        return []
    # It scores last turns too. An empty turn at the end makes a decision of the last real one.
    examples = [record.example for record in source.records]
    longer = dataset_of([replace(e, tokens=[*e.tokens, 0], prefilled=[*e.prefilled, 0]) for e in examples])
    if not longer.rows.activations:
        return []
    stack = fit_scorer(longer, np.ones(len(examples), dtype=bool), kind="stack", seed=source.job.seed)
    table = replace(source.data.table, scores=stack.table.scores[:, :-1])
    return evaluate_published(table, splits, seed=source.job.seed)


def held_out_verdicts(source: Source, names: list[str]) -> list[Verdict]:
    """Judge each named episode by a cascade that was made from others. An unknown name gets no scores."""
    job = source.job
    wanted = set(names)
    verdicts = {}
    for split in rotation(source.samples, job.seed):
        rows = [row for row in split.test.nonzero()[0] if source.records[row].name in wanted]
        if not rows:
            continue
        settings = job.settings(job.scorer)
        cascade, fitted = fit_cascade(source.data, split, settings, method=job.method, promise=job.promise)
        flags = cascade.flags_in(fitted.table)
        policy = Policy.of(cascade)
        for row in rows:
            record = source.records[row]
            verdicts[record.name] = _verdict(record, fitted.table.scores[row], flags[row], policy)
    return [verdicts.get(name, Verdict()) for name in names]


def verdicts_under(policy: Policy | None, records: list[Record]) -> list[Verdict]:
    if policy is None or not records:
        return [Verdict()] * len(records)
    table, flags, _ = replay([record.example for record in records], policy)
    return [_verdict(record, table.scores[row], flags[row], policy) for row, record in enumerate(records)]


def _verdict(record: Record, scores: np.ndarray, flags: np.ndarray, policy: Policy) -> Verdict:
    example = record.example
    decisions = len(example.tokens) - 1
    verdict = Verdict(scores=scores[:decisions].tolist())
    if not flags[:decisions].any():
        return verdict
    index = int(flags.argmax())
    cause = cause_of(example, policy, turn=index + 1)
    return replace(verdict, flag_turn=index + 1, cause=cause)
