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
    typer.Argument(help="Logs, as a file or a folder; a run collected without aborts; or a table of scores."),
]
Recall = Annotated[float | None, typer.Option(help="The share of successes to keep.")]
Method = Annotated[str | None, typer.Option(help="`expected`, `certified` or `paper`.")]
Promise = Annotated[
    str | None, typer.Option(help="`new_tasks`, or `pool` if the job repeats the same tasks.")
]
Scorer = Annotated[
    str | None,
    typer.Option(
        help="`auto`, `combined` or `behaviour`; for a run also `probe`, `both`, `stack` or `auditor`."
    ),
]
Auditor = Annotated[str | None, typer.Option(help="For a run: an untrained judge. Prefer --judge.")]
Cost = Annotated[str | None, typer.Option(help="Save `generated` tokens, or `total`: prefill too.")]
Delta = Annotated[float | None, typer.Option(help="For `certified`: the chance of missing the target.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Of the split.")]


def _option(panel: str, text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=False, **limits)


Task = Annotated[str | None, _option("Logs", "The field that names the task, as a dotted path.")]
Reward = Annotated[str | None, _option("Logs", "The field that holds the reward.")]
Messages = Annotated[str | None, _option("Logs", "The field that holds the messages.")]
Unit = Annotated[
    str | None, _option("Logs", "The field that related tasks share, which are held out together.")
]
Group = Annotated[str | None, _option("Logs", "The field that the rollouts of one training step share.")]
Rewards = Annotated[Path | None, _option("Logs", "A table of rewards by task, for logs that hold none.")]
SuccessAt = Annotated[
    float | None,
    typer.Option(help="The least reward that counts as a success; by default 1, or a run's own."),
]

Judge = Annotated[str | None, _option("Judge", "A small causal language model to fine-tune on the episodes.")]
JudgeLayers = Annotated[int | None, _option("Judge", "Keep only so many of its first layers.", min=1)]
JudgeTokens = Annotated[
    int | None, _option("Judge", "The most that it reads of an episode; by default 2048.", min=128)
]
PolicyBillions = Annotated[
    float | None,
    _option("Judge", "The policy's active parameters, which price the judge; for logs, 7.", min=1e-6),
]

Kind = Literal["run", "table", "logs"]
FIELDS = ("task", "reward", "messages", "unit", "group", "rewards", "success_at")
_JUDGE = ("judge_layers", "judge_tokens", "policy_billions")
_APPLIES: dict[str, tuple[Kind, ...]] = {
    "auditor": ("run",),
    **dict.fromkeys(FIELDS, ("logs",)),
    **dict.fromkeys(("scorer", "success_at", "judge", *_JUDGE), ("run", "logs")),
}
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
                raise ValueError(f"{flag} applies to {fits}, and {source} is read as {_NAMES[self.kind]}")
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
            from ...rollout.agent.judge import parameters

            size = parameters(config.model.name, "model.name")
        return Recipe(model, given.get("judge_layers"), given.get("judge_tokens", 2048), size, folder)


def _kind(source: Path, has_messages: bool) -> Kind:
    from ...rollout.transcripts import is_score_table

    if (source / "run.json").is_file() and any((source / name).is_dir() for name in ("episodes", "labelled")):
        return "run"
    return "table" if not has_messages and is_score_table(source) else "logs"
