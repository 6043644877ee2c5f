"""The options that `calibrate`, `evaluate` and `show` share, and the three kinds of source that they read."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ..report.answers.question import Kind
    from .asking import Request
    from .sources import Job, Logs, Source
    from .training_judge import Recipe

SourcePath = Annotated[
    Path,
    typer.Argument(
        help="Logs (a file or a folder of transcripts with rewards), the folder of a run collected without "
        "aborts, or a table of your own failure scores (CSV or Parquet)."
    ),
]


def _option(panel: str | None, text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=False, **limits)


Recall = Annotated[
    float | None, _option(None, "The recall target: the share of would-be successes to keep. Default: 0.9.")
]
Method = Annotated[
    str | None,
    _option(
        None,
        "How the threshold is set. `expected` (the default) meets the recall target on average. `certified` "
        "meets it with probability 1 - delta, and saves less. `paper` is the method of Ruan et al.",
    ),
]
Promise = Annotated[
    str | None,
    _option(
        None,
        "What the recall target holds for. `new_tasks`: tasks never seen. `pool`: a job that repeats these "
        "same tasks, which can use each task's history, and usually saves more. The default of `calibrate` "
        "is `new_tasks`. `evaluate` and `show` take `pool` if the source repeats its tasks.",
    ),
]
Scorer = Annotated[
    str | None,
    _option(
        None,
        "The model that predicts failure. `combined` reads text, behaviour and, in a run, a hidden state of "
        "the policy. `behaviour` leaves out the hidden state. `stack` is that of Ruan et al., and needs a "
        "run. `auto` (the default) is `combined`, or `stack` with `--method paper` on a run.",
    ),
]
Auditor = Annotated[str | None, typer.Option(hidden=True)]
"""This flag was removed. It is still parsed, so that its error can name what replaces it."""
Cost = Annotated[
    str | None,
    _option(
        None,
        "The tokens to save: `generated` (the default), or `total`, which adds prompt tokens. In logs, those "
        "are estimated from the length of the environment's answers.",
    ),
]
Delta = Annotated[
    float | None,
    _option(None, "For `--method certified`: the accepted chance of missing the target. Default: 0.05."),
]
Seed = Annotated[
    int | None, _option(None, "The seed of the random split of the episodes. Default: 0.", min=0)
]

Task = Annotated[
    str | None, _option("Logs", "The field that names the task, as a dotted path such as `meta.id`.")
]
Reward = Annotated[
    str | None,
    _option(
        "Logs", "The field that holds the episode's final reward, or a sum such as `correct + 0.2*format`."
    ),
]
Messages = Annotated[str | None, _option("Logs", "The field that holds the episode's messages.")]
Unit = Annotated[
    str | None,
    _option("Logs", "A field that related tasks share, such as their scenario. They are held out together."),
]
Group = Annotated[
    str | None,
    _option(
        "Logs",
        "A field that a task's rollouts share if they were made together. Under `--promise pool` they are "
        "held out together. If it holds whole numbers, and no other field names the step, they are training "
        "steps.",
    ),
]
Rewards = Annotated[Path | None, _option("Logs", "A table of rewards, for logs that hold none.")]
RewardsBy = Annotated[
    str | None,
    _option("Logs", "The field by which `--rewards` is joined, such as an episode's id. Default: the task."),
]
SuccessAt = Annotated[float | None, _option(None, "The least reward that counts as a success. Default: 1.")]

Judge = Annotated[
    str | None,
    _option(
        "Judge", "A small language model to fine-tune as a judge, which reads an episode to predict failure."
    ),
]
JudgeLayers = Annotated[
    int | None, _option("Judge", "Keep only this many of the judge's first layers.", min=1)
]
JudgeTokens = Annotated[
    int | None,
    _option("Judge", "The most tokens of an episode that the judge reads. Default: 2048.", min=128),
]
PolicyBillions = Annotated[
    float | None,
    _option(
        "Judge",
        "The policy's active parameters in billions, to weigh the judge's cost. Default for logs: 7.",
        min=1e-6,
    ),
]

FIELDS = ("task", "reward", "messages", "unit", "group", "rewards", "rewards_by")
JOB = ("recall", "method", "promise", "delta", "cost", "scorer", "seed", "success_at", "test_share")
_JUDGE = ("judge_layers", "judge_tokens", "policy_billions")
_NEED_EPISODES = ("scorer", "success_at", "judge", *_JUDGE)
IF_LOGS = ". If it holds transcripts, name their field with --messages"
_NAMES = {"run": "a run", "table": f"a table of scores{IF_LOGS}", "logs": "logs"}


class Options:
    """The options that were given, checked against the kind of the source."""

    def __init__(self, source: Path, **options: Any) -> None:
        self.path = source
        self._given = {name: value for name, value in options.items() if value is not None}
        if "auditor" in self._given:
            raise ValueError("--auditor was removed. Use --judge MODEL, which fine-tunes the model first")
        self.kind: Kind = _kind(source, has_messages="messages" in self._given)
        read_as = f"{source} is read as {_NAMES[self.kind]}"
        for name in self._given:
            flag = _flag(name)
            if name in FIELDS and self.kind != "logs":
                raise ValueError(f"{flag} applies to logs, and {read_as}")
            if name in _NEED_EPISODES and self.kind == "table":
                raise ValueError(f"{flag} applies to a run or to logs, and {read_as}")
            if name in _JUDGE and "judge" not in self._given:
                raise ValueError(f"{flag} needs --judge")
        if self.kind == "logs" and self._given.get("scorer") == "stack":
            raise ValueError(
                "for logs, which have no activations, --scorer must be auto, combined or behaviour"
            )

    def among(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self._given[name] for name in names if name in self._given}

    def job(self) -> "Job":
        """Give the job for logs or a table, which have no settings of their own."""
        from .sources import Job

        return Job(**self.among(JOB))

    def success_at(self) -> float | None:
        """Give the least reward of a success, if the user has said it."""
        return self.job().success_at if "success_at" in self._given else None

    @property
    def has_promise(self) -> bool:
        return "promise" in self._given

    def read(self, infer_promise: bool, logs: "Logs | None" = None) -> "Source":
        """Read the finished episodes of a run or of logs. `logs` are those, if they have been read already.

        With `infer_promise`, logs get the promise that suits them, unless the user has given one.
        """
        from .sources import read_logs, read_run, source_of_logs

        if self.kind == "run":
            return read_run(self.path, **self.among(JOB))
        job = self.job()
        logs = logs or read_logs(self.path, self.success_at(), **self.among(FIELDS))
        return source_of_logs(logs, job, infer_promise=infer_promise and not self.has_promise)

    def request(self) -> "Request":
        """Give what `evaluate` was asked, with the options that its lines to paste must repeat."""
        from ...calibration.types import check_choice
        from .asking import Request

        purpose = self._given.get("purpose")
        if purpose is not None:
            check_choice("--for", purpose, ("training", "collection", "evaluation"))
        repeated = self.among((*FIELDS, "success_at", "method", "delta", "cost", "scorer", "seed"))
        return Request(
            kind=self.kind,
            source=as_argument(self.path),
            options=[part for name, value in repeated.items() for part in (_flag(name), str(value))],
            settings=self.among(("success_at", "cost")),
            purpose=purpose,
            splits=self._given.get("splits"),
            episodes=self._given.get("episodes"),
        )

    def judge(self, folder: Path | None = None) -> "Recipe | None":
        from .training_judge import Recipe

        if "judge" not in self._given:
            return None
        return Recipe(
            model=self._given["judge"],
            layers=self._given.get("judge_layers"),
            tokens=self._given.get("judge_tokens", 2048),
            policy_billions=self._given.get("policy_billions"),
            folder=folder,
        )


def as_argument(path: Path) -> str:
    """Write a path so that no command takes it for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(source: Path, has_messages: bool) -> "Kind":
    from ...rollout.transcripts import is_score_table

    if (source / "run.json").is_file() and any((source / name).is_dir() for name in ("episodes", "labelled")):
        return "run"
    return "table" if not has_messages and is_score_table(source) else "logs"
