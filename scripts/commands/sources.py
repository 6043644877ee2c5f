"""Reads logs, a proxy's folder or a run into one form, which all the commands then treat alike."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from ...calibration.calibrate import MORE_DECISIONS
from ...calibration.types import Cost, Method, Promise, check_choice, check_settings
from ...envs.masking import mask_secrets
from ...probes import ScorerKind
from ...rollout.gating.dataset import Dataset, dataset_of
from ...rollout.gating.examples import Example, examples_of
from ...rollout.gating.fitting import check_logs, scorer_kind
from ...rollout.gating.outcome import is_success
from ...rollout.gating.settings import Settings
from ...rollout.transcripts import read_transcripts
from ...rollout.transcripts.fields import digest
from ..console import results
from ..report.stories import Record, record_of
from .questions import Steps, promise_of, steps_of

if TYPE_CHECKING:
    from ...rollout import Config

MOST_CELLS = 3 * 10**7
"""The limit on episodes times the turns of the longest. Tables are padded, at about 200 bytes a cell."""


@dataclass(frozen=True)
class Job:
    """What a cascade is made for, and how the episodes are split to make it."""

    recall: float = 0.9
    method: Method = "expected"
    promise: Promise = "new_tasks"
    promise_reason: str = "as --promise says"
    delta: float = 0.05
    cost: Cost = "generated"
    scorer: ScorerKind | Literal["auto"] = "auto"
    seed: int = 0
    success_at: float = 1.0
    calibrate_share: float | None = None
    """For `certified` and `paper`. By default, half of what is not held out calibrates."""
    test_share: float | None = None
    """By default, `evaluate` holds out a quarter, and `calibrate` nothing."""
    audit_probability: float | None = None

    def __post_init__(self) -> None:
        check_settings(
            self.recall, method=self.method, delta=self.delta, promise=self.promise, cost=self.cost
        )
        if self.scorer in ("probe", "both", "auditor"):
            raise ValueError(
                f"the scorer `{self.scorer}` was removed. Use `combined`, which reads the hidden states, and "
                "with --judge a judge too"
            )
        check_choice("scorer", self.scorer, ("auto", *get_args(ScorerKind)))
        if not math.isfinite(self.success_at):
            raise ValueError("--success-at must be a finite number")

    @classmethod
    def of(cls, config: "Config") -> "Job":
        calibration = config.calibration
        return cls(
            recall=calibration.recall,
            method=calibration.method,
            promise=calibration.promise,
            promise_reason="as calibration.promise says",
            delta=calibration.delta,
            cost=calibration.cost,
            scorer=config.probes.scorer,
            seed=config.seed,
            success_at=config.env.success_reward,
            calibrate_share=calibration.calibrate_share,
            test_share=calibration.test_share,
            audit_probability=config.gate.audit_probability,
        )

    def for_tasks(self, tasks: np.ndarray, groups: np.ndarray) -> "Job":
        """Return the job with the promise that suits these episodes."""
        promise, reason = promise_of(tasks, groups)
        return replace(self, promise=promise, promise_reason=reason)

    def settings(self, scorer: ScorerKind | Literal["auto"]) -> Settings:
        return Settings(
            recall=self.recall,
            delta=self.delta,
            cost=self.cost,
            scorer=scorer,
            seed=self.seed,
            success_at=self.success_at,
        )


@dataclass(frozen=True, eq=False)
class Source:
    """Finished episodes, with the job that they are to be evaluated or calibrated for."""

    records: list[Record]
    data: Dataset
    """It has a row of its table for each record."""
    job: Job
    notes: list[str] = field(default_factory=list)
    """For logs, these say what was understood of them."""
    provenance: dict[str, Any] = field(default_factory=dict)
    """For a run, these are the `conditions` and the `source` that its cascades record."""
    policy: str | None = None
    """For a run, this names its model."""
    reward_hint: str = ""
    """For a run, this says how another `env.success_reward` could give more successes or failures."""
    steps: list[int] | None = None
    """For logs of training, this has each record's step."""
    purpose_reason: str = "a run has one fixed policy"
    """Why the episodes are taken to come from training, or not."""
    trainer: str = ""
    """What wrote the logs, if that is known."""

    @property
    def samples(self) -> np.ndarray:
        """For each episode, the independent sample that a split must keep it in."""
        return self.data.samples(self.job.promise)

    def scorers(self) -> list[ScorerKind]:
        """List the job's scorer, and after it the others that show what hidden states add."""
        kinds: list[ScorerKind] = [scorer_kind(self.data, self.job.scorer, self.job.method)]
        for kind in ("combined", "behaviour"):
            if self.data.rows.activations and kind not in kinds:
                kinds.append(kind)
        return kinds


def read_run(folder: Path, config: "Config | None" = None, **changes: Any) -> Source:
    """Read a run's episodes without aborts. The job is that of `config`, or the run's own, with `changes`."""
    # The light install lacks what reads a run.
    from ...rollout import load_config
    from ...rollout.storage.labelled import read_labelled

    run = read_labelled(folder, success_at=changes.get("success_at"))
    config = config or load_config(run.manifest.config)
    job = replace(Job.of(config), **changes)
    if "promise" in changes:
        job = replace(job, promise_reason=Job.promise_reason)
    run.check_promise(job.promise)
    return Source(
        records=list(map(record_of, run.episodes, run.examples)),
        data=run.data,
        job=job,
        provenance={
            "conditions": run.conditions(job.promise),
            "source": {"seed": run.manifest.config["seed"], "visits": run.visits},
        },
        policy=config.model.name,
        reward_hint=run.reward_hint(),
    )


class Logs(NamedTuple):
    """Every logged episode that has a reply, whether or not it has an outcome."""

    records: list[Record]
    notes: list[str]
    steps: Steps
    """The steps of the records that have a reward."""
    trainer: str
    doubt: str = ""
    """Why it is unclear which episodes succeeded, if it is."""


def read_logs(path: Path, success_at: float | None = None, characters: bool = False, **fields: Any) -> Logs:
    """Read logs, and print what was understood. `fields` are those of `read_transcripts`.

    Without `success_at`, a success is what the record calls one, or else has a reward of at least 1.
    """
    logs = read_transcripts(path, **fields)
    is_given = success_at is not None
    success_at = 1.0 if success_at is None else success_at
    replied = {
        number: log.by_reward() if is_given else log
        for number, log in enumerate(logs, 1)
        if any(message["role"] == "assistant" for message in log.messages)
    }
    if not replied:
        raise ValueError(
            f"no episode in {path} has a message from the assistant. If the replies are in another field, "
            "name it with --messages"
        )
    examples = examples_of(list(replied.values()), success_at, characters=characters, need_rewards=False)
    records = [
        Record(name=str(number), example=example, messages=log.messages, origin=log.source)
        for (number, log), example in zip(replied.items(), examples, strict=True)
    ]
    notes = [*logs.notes, *_describe(examples, success_at)]
    if len(replied) < len(logs):
        notes.append(f"Left out: {len(logs) - len(replied):,} episodes without a reply.")
    repeats = len(replied) - len({digest([log.task, log.messages]) for log in replied.values()})
    if repeats:
        notes.append(
            f"{repeats:,} episodes repeat another of their task word for word. Nothing shows them to be "
            "copies, so they count as rollouts of their own."
        )
    notes = list(map(mask_secrets, notes))
    for note in notes:
        results.print(note, soft_wrap=True)
    rewarded = [log for log in replied.values() if log.reward is not None]
    return Logs(
        records=records,
        notes=notes,
        steps=steps_of(rewarded, is_proxy=logs.writer == "proxy"),
        trainer=logs.writer,
        doubt=max(log.doubt for log in replied.values()),
    )


def source_of_logs(logs: Logs, job: Job, infer_promise: bool = False) -> Source:
    """Keep the episodes that have a reward. Raise ValueError if they cannot support an answer."""
    aborted = [record for record in logs.records if record.example.outcome.aborted]
    if aborted:
        raise ValueError(
            f"a gate cut {len(aborted):,} of these episodes short (the first: {aborted[0].origin}), so the "
            "successes that it lost are hidden. Collect episodes with the gate off, or in shadow mode"
        )
    records = [record for record in logs.records if record.example.outcome.reward is not None]
    if not records:
        raise ValueError(
            "the logs hold no rewards. Name their field with --reward, or give a table of them with "
            "--rewards; or else collect episodes with each one's final reward"
        )
    if logs.doubt:
        raise ValueError(logs.doubt)
    longest = max(records, key=lambda record: record.example.outcome.turns)
    turns = longest.example.outcome.turns
    if len(records) * turns > MOST_CELLS:
        raise ValueError(
            f"{longest.origin}: an episode of {turns:,} turns among {len(records):,} episodes is too long; "
            f"their product may be at most {MOST_CELLS:,}. Use a random part of the logs"
        )
    data = dataset_of([record.example for record in records])
    table = data.table
    if not table.decisions.any():
        raise ValueError(
            "every episode of the logs ends after one reply, so a gate had no chance to act. If the task has "
            "more turns, collect episodes of several, with each reply as a message of its own. If not, "
            f"doomcut's own collector can help. {MORE_DECISIONS}"
        )
    check_logs(data, job.success_at)
    if table.success.all():
        raise ValueError(
            f"every episode is a success, with a reward of at least {job.success_at:g}, so there is "
            "nothing to abort. If a success needs more, raise --success-at; or else collect failures too"
        )
    if len(set(table.unit)) == 1:
        kind = "task" if len(set(table.task)) == 1 else "unit"
        raise ValueError(
            f"all the episodes are of one {kind}, {table.unit[0]!r:.60}, so none can be held out. If another "
            f"field names the {kind}, give it with --{kind}; or else collect a hundred tasks or more"
        )
    return Source(
        records=records,
        data=data,
        job=job.for_tasks(table.task, data.groups) if infer_promise else job,
        notes=logs.notes,
        steps=logs.steps.numbers,
        purpose_reason=logs.steps.reason,
        trainer=logs.trainer,
    )


def _describe(examples: list[Example], success_at: float) -> list[str]:
    outcomes = [example.outcome for example in examples]
    tasks = len({outcome.task for outcome in outcomes})
    units = len({example.unit for example in examples})
    size = f"{len(outcomes):,} episodes of {tasks:,} tasks"
    if units != tasks:
        size += f", in {units:,} sets of related tasks"
    ends = Counter(outcome.success for outcome in outcomes)
    rewarded = ends[True] + ends[False]
    rate = "None has a reward."
    if rewarded:
        by_reward = all(each.success in (None, is_success(each.reward or 0, success_at)) for each in outcomes)
        kind = f"rewards of at least {success_at:g}" if by_reward else "that the logs call successes"
        rate = f"Success rate: {ends[True] / rewarded:.1%} ({ends[True]:,} {kind})."
    counted = "Tokens are counted by each reply's usage.completion_tokens."
    if outcomes[0].counted == "characters":
        counted = "Tokens are counted as characters, since not every episode has usage.completion_tokens."
    turns = [outcome.turns for outcome in outcomes]
    notes = [
        f"{size}. {rate}",
        f"Turns: {np.median(turns):g} at the median, {max(turns):,} at most, and {sum(turns):,} in all.",
        f"{counted} That makes {sum(outcome.tokens for outcome in outcomes):,} generated.",
    ]
    if ends[None] and rewarded:
        notes.append(
            f"Left out of every figure: {ends[None]:,} episodes without a reward. If they were stopped for "
            "looking doomed, or for their length, the savings and the recall here are off."
        )
    return notes
