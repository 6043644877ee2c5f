"""Evaluates and calibrates on logs."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ...calibration import Cascade
from ...calibration.evaluation import Evaluation
from ...calibration.files import write_atomically
from ...calibration.splits import Split, split_samples
from ...calibration.trials import Scored, evaluate
from ...calibration.types import Method, Promise, check_settings
from ...rollout.gating.dataset import Dataset
from ...rollout.gating.fitting import fit_scoring
from ...rollout.gating.logs import calibrate_logs, score_logs
from ...rollout.gating.settings import Settings
from ..console import printable
from .evaluating import show_progress
from .logs import Logs
from .training_judge import Recipe, with_judge
from .verdicts import held_out, write_stories


@dataclass(frozen=True)
class Job:
    """What a gate would be made for."""

    settings: Settings
    method: Method = "expected"
    promise: Promise = "new_tasks"

    def __post_init__(self) -> None:
        check_settings(self.settings.recall, self.method, promise=self.promise)

    def cascade(self, data: Dataset, split: Split) -> Cascade:
        terms = split, self.method, self.promise, self.settings
        return calibrate_logs(score_logs(data, *terms), *terms)


def evaluate_logs(
    logs: Logs, job: Job, splits: int, test_share: float = 0.25, judge: Recipe | None = None
) -> Evaluation:
    data, settings = logs.data, job.settings

    def score(split: Split) -> Scored:
        scoring = score_logs(data, split, job.method, job.promise, settings)
        tables = {"default": scoring.tables[scoring.chosen]}
        if not judge:
            return Scored(tables)
        judged = with_judge(data, [each.messages for each in logs.episodes], split.fit, judge, settings.seed)
        tables["judge"] = fit_scoring(judged.data, split.fit, "auditor", settings.seed).tables["auditor"]
        return Scored(tables, overheads={"judge": judged.cost})

    found = evaluate(
        data.table,
        splits,
        job.promise,
        cost=settings.cost,
        delta=settings.delta,
        test_share=test_share,
        seed=settings.seed,
        score=score,
        counters=data.counters(),
        track=show_progress,
        samples=data.samples(job.promise),
    )
    unit = "characters" if data.characters else "tokens"
    return found.model_copy(update={"method": job.method, "unit": unit, "notes": logs.notes})


def calibrate_on(logs: Logs, job: Job, judge: Recipe | None = None) -> Cascade:
    """As `Gate.fit` does."""
    data, seed = logs.data, job.settings.seed
    split = split_samples(data.samples(job.promise), 0.5, 0, seed)
    if not judge:
        return job.cascade(data, split)
    data = with_judge(data, [each.messages for each in logs.episodes], split.fit, judge, seed).data
    scoring = fit_scoring(data, split.fit, "auditor", seed)
    return calibrate_logs(scoring, split, job.method, job.promise, job.settings)


def write_episodes(logs: Logs, job: Job, out: Path) -> None:
    """Every episode's verdict as a table, and the stories that the report tells."""
    verdicts = held_out(
        logs.data, logs.examples, logs.data.samples(job.promise), job.cascade, job.settings.seed
    )
    rows = [
        {
            "episode": number,
            "task": _cell(episode.task),
            "source": _cell(episode.source),
            "reward": episode.reward,
            "success": example.outcome.success,
            "turns": example.outcome.turns,
            "tokens": example.outcome.tokens,
            "stopped_after": verdict.flag_turn,
            "saved": sum(example.tokens[verdict.flag_turn :]) if verdict.flag_turn else 0,
        }
        for number, episode, example, verdict in zip(
            logs.numbers, logs.episodes, logs.examples, verdicts.values(), strict=True
        )
    ]
    table = pd.DataFrame(rows).astype({"stopped_after": "Int64"})
    write_atomically(out / "episodes.csv", table.to_csv(index=False).encode())
    write_stories(verdicts, logs.data.table.success, logs.story, job.settings.recall, out)


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)
