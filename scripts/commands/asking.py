"""Evaluates logs, a run or a table for the job at hand, and does only the work that its answer needs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...calibration import ScoreTable
from ...calibration.baselines import cap_counts
from ...calibration.evaluation import Evaluation
from ...calibration.splits import Split
from ...calibration.training_forecast import TrainingForecast
from ...calibration.trials import Scored
from ...rollout.forecasting import forecast_training
from ..console import messages
from ..report.answers.question import Kind, Purpose, Question
from .evaluating import evaluate_source, evaluate_table
from .questions import spread_of
from .sources import Job, Source
from .training_judge import Recipe
from .yields import YieldSearch

MOST_SPLITS = 20
FEWEST_SPLITS = 5
SPLIT_EPISODES = 24_000
"""By default, the splits times the episodes is about this. Large logs have little noise to average away."""

_SCOPES = {"pool": "a pool of repeated tasks", "new_tasks": "new tasks"}
_PLUGIN_SETTINGS = {"verifiers": {"baseline": "group", "skip_below": 0}, "proxy": {"skip_below": 0}}
"""These callers cannot use all of the gate, so their forecast must not either."""


@dataclass(frozen=True)
class Request:
    """What the user asked for. None leaves a choice to the logs."""

    kind: Kind
    source: str
    options: list[str] = field(default_factory=list)
    """The arguments that `doomcut calibrate` needs too."""
    settings: dict[str, float | str] = field(default_factory=dict)
    purpose: Purpose | None = None
    splits: int | None = None
    episodes: int | None = None
    """The length of the training run to forecast."""


class Findings(NamedTuple):
    evaluation: Evaluation
    question: Question


def ask_source(source: Source, request: Request, judge: Recipe | None = None) -> Findings:
    table = source.data.table
    if request.purpose == "training" or (request.purpose is None and source.steps):
        # The answer comes from the replay, so the splits serve only the report's comparison of rules.
        evaluation = evaluate_source(source, request.splits or FEWEST_SPLITS, judge=judge)
        question = _question(request, "training", source.purpose_reason, source.job)
        found = {"training": _forecast(source, request.episodes), "trainer": source.trainer}
        return Findings(evaluation, question.model_copy(update=found))
    question = _question(request, "collection", source.purpose_reason, source.job)
    search = YieldSearch(table, source.job, source.data.counters())
    evaluation = evaluate_source(source, _splits(request, table), judge=judge, watch=search.add)
    found = {"yields": search.yields(), "spread": spread_of(table)}
    return Findings(evaluation, question.model_copy(update=found))


def ask_table(table: ScoreTable, job: Job, request: Request) -> Findings:
    if request.purpose == "training":
        raise ValueError(
            "--for training replays the online gate, which reads the episodes themselves, and a table of "
            "scores holds none. Give it logs or a run"
        )
    question = _question(request, "collection", "a table of scores has no training steps", job)
    search = YieldSearch(table, job, cap_counts(table))

    def score(split: Split) -> Scored:
        search.add(split, table)
        return Scored({"scores": table}, for_certified={"scores": table})

    evaluation = evaluate_table(table, job, _splits(request, table), score=score)
    found = {"yields": search.yields(), "spread": spread_of(table)}
    return Findings(evaluation, question.model_copy(update=found))


def _splits(request: Request, table: ScoreTable) -> int:
    return request.splits or min(MOST_SPLITS, max(FEWEST_SPLITS, SPLIT_EPISODES // len(table)))


def _question(request: Request, usual: Purpose, reason: str, job: Job) -> Question:
    purpose = request.purpose or usual
    if request.episodes and purpose != "training":
        raise ValueError(f"--episodes is the length of a training run, and {reason}. Add --for training")
    if request.purpose:
        reason = "as --for says"
    return Question(
        purpose=purpose,
        conclusion=f"The job: {purpose} ({reason}), on {_SCOPES[job.promise]} ({job.promise_reason}).",
        kind=request.kind,
        source=request.source,
        options=request.options,
        settings=request.settings,
    )


def _forecast(source: Source, episodes: int | None) -> TrainingForecast:
    settings = source.job.settings("auto").model_copy(update=_PLUGIN_SETTINGS.get(source.trainer, {}))
    examples = [record.example for record in source.records]
    with messages.status("Replaying training"):
        return forecast_training(examples, source.steps, settings, episodes, source.job.promise)
