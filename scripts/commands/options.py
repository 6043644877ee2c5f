"""The options that `calibrate`, `evaluate` and `show` share, and the three kinds of source that they read."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from ...rollout import Config
    from ...rollout.storage.labelled import Labelled
    from .log_trials import Job
    from .training_judge import Recipe

Source = Annotated[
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
        "What the recall target holds for. `new_tasks` (the default): tasks never seen. `pool`: a job that "
        "repeats these same tasks, as most RL training does. `pool` can use each task's history, and "
        "usually saves more.",
    ),
]
Scorer = Annotated[
    str | None,
    _option(
        None,
        "The model that predicts failure. `auto` (the default) chooses. `combined` reads text and behaviour, "
        "and `behaviour` only counts, such as lengths and errors. A run also allows `probe` (a hidden state "
        "of the policy), `both` (probe and behaviour), `stack` (that of Ruan et al.) and `auditor` (a "
        "judge).",
    ),
]
Auditor = Annotated[
    str | None,
    _option(
        "Judge", "For a run: a second model that reads each episode, without training. Prefer `--judge`."
    ),
]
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
Reward = Annotated[str | None, _option("Logs", "The field that holds the episode's final reward.")]
Messages = Annotated[str | None, _option("Logs", "The field that holds the episode's messages.")]
Unit = Annotated[
    str | None,
    _option("Logs", "A field that related tasks share, such as their scenario. They are held out together."),
]
Group = Annotated[
    str | None,
    _option(
        "Logs",
        "A field that a task's rollouts share if they were made together, such as the training step. Under "
        "`--promise pool` they are held out together, so that none is scored from the others' outcomes.",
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

Kind = Literal["run", "table", "logs"]
FIELDS = ("task", "reward", "messages", "unit", "group", "rewards", "rewards_by", "success_at")
_JUDGE = ("judge_layers", "judge_tokens", "policy_billions")
_APPLIES: dict[str, tuple[Kind, ...]] = {
    "auditor": ("run",),
    **dict.fromkeys(FIELDS, ("logs",)),
    **dict.fromkeys(("scorer", "success_at", "judge", *_JUDGE), ("run", "logs")),
}
IF_LOGS = ". If it holds transcripts, name their field with --messages"
_NAMES = {"run": "a run", "table": "a table of scores", "logs": "logs"}


class Options:
    """Those that were given, checked against the kind of the source."""

    def __init__(self, source: Path, **options: Any) -> None:
        self.source, self._given = (
            source,
            {name: value for name, value in options.items() if value is not None},
        )
        self.kind = _kind(source, "messages" in self._given)
        for name in self._given:
            flag, kinds = "--" + name.replace("_", "-"), _APPLIES.get(name, (self.kind,))
            if self.kind not in kinds:
                fits = " or to ".join(_NAMES[kind] for kind in kinds)
                taken_for = _NAMES[self.kind] + IF_LOGS * (self.kind == "table")
                raise ValueError(f"{flag} applies to {fits}, and {source} is read as {taken_for}")
            if name in _JUDGE and "judge" not in self._given:
                raise ValueError(f"{flag} needs --judge")
        if not abs(self._given.get("success_at", 1)) < float("inf"):
            raise ValueError("--success-at must be a finite number")

    def among(self, *names: str) -> dict[str, Any]:
        return {name: self._given[name] for name in names if name in self._given}

    def job(self) -> "Job":
        from ...calibration.types import check_settings
        from ...rollout.gating.settings import Settings
        from .log_trials import Job

        check_settings(self._given.get("recall", 0.9), **self.among("method", "delta", "promise", "cost"))
        if self._given.get("scorer", "auto") not in ("auto", "combined", "behaviour"):
            raise ValueError(
                "for logs, which have no activations, --scorer must be auto, combined or behaviour"
            )
        settings = Settings(**self.among("recall", "delta", "cost", "seed", "scorer", "success_at"))
        return Job(settings, **self.among("method", "promise"))

    def run(self) -> tuple["Labelled", "Config"]:
        """With its own settings, but for those given."""
        from ...rollout import load_config
        from ...rollout.storage.labelled import read_labelled

        data = read_labelled(self.source, **self.among("success_at"))
        settings = data.manifest.config | self.among("seed")
        settings["probes"] = settings["probes"] | self.among("scorer", "auditor")
        terms = self.among("recall", "method", "promise", "delta", "cost", "test_share")
        return data, load_config(settings | {"calibration": settings["calibration"] | terms})

    def judge(self, config: "Config | None" = None, folder: Path | None = None) -> "Recipe | None":
        from .training_judge import Recipe

        if (model := (given := self._given).get("judge")) is None:
            return None
        size = given.get("policy_billions", 7) * 1e9
        if config and "policy_billions" not in given:
            from .training_judge import parameters

            size = parameters(config.model.name, "model.name")
        return Recipe(model, given.get("judge_layers"), given.get("judge_tokens", 2048), size, folder)


def _kind(source: Path, has_messages: bool) -> Kind:
    from ...rollout.transcripts import is_score_table

    if (source / "run.json").is_file() and any((source / name).is_dir() for name in ("episodes", "labelled")):
        return "run"
    return "table" if not has_messages and is_score_table(source) else "logs"
