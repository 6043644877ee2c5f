"""The sections that set up the gate: `gate`, `probes`, `calibration` and `training`."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from ...calibration.types import Cost, Method, Promise
from ...probes import ScorerKind
from ..gating.budget import Guarantee
from ..gating.settings import Settings
from ..gating.types import Baseline, Mode, Stopping
from .section import Section

_GATE = Settings()
"""A setting that `Gate` also takes has the same default there and here."""

_NO_UNTRAINED_JUDGE = (
    "the untrained judge (`auditor`) has been removed. Leave that setting out, and train a judge with "
    "`doomcut calibrate RUN --judge MODEL`"
)


class GateConfig(Section):
    mode: Mode | None = Field(
        default=None,
        description="`off`; `shadow`, which flags but aborts nothing; or `abort`. By default `abort` with a "
        "cascade, and otherwise `shadow`. See [gate modes](collector.md#gate-modes).",
    )
    audit_probability: float = Field(
        default=_GATE.audit_probability,
        ge=0,
        le=1,
        description="The chance that a flagged episode is audited: it runs on, to show what aborts cost. In "
        "training, it is the least such chance.",
    )
    timeout: float = Field(
        default=5.0, gt=0, description="Seconds to wait for the scorer. After that, the episode runs on."
    )
    replicas: int = Field(
        default=1,
        ge=1,
        description="The number of scorer processes, at most `workers.count`. Each worker uses one of them.",
    )
    allow_changes: list[str] = Field(
        default=[],
        description="Conditions, such as `env.id`, whose change you know not to affect the episodes. A "
        "cascade or a resume is then [not refused](collector.md#changes-that-are-refused) for it.",
    )
    every_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Let the gate also decide [inside a reply](engines.md#long-replies), each time this "
        "many tokens have been generated.",
    )

    @field_validator("mode", mode="before")
    @classmethod
    def _yaml_off(cls, mode: object) -> object:
        return "off" if mode is False else mode


class ProbesConfig(Section):
    scorer: Literal["auto", ScorerKind] = Field(
        default=_GATE.scorer,
        description="The [scorer](scorers.md): `combined` (text, behaviour, the task's history and a probe "
        "on a hidden state), `behaviour` (the same without hidden states) or `stack` (the paper's; not for "
        "training). `auto` means `stack` with the method `paper`, and otherwise `combined`.",
    )
    layers: list[PositiveInt] | None = Field(
        default=None,
        min_length=1,
        description="The indices into `hidden_states` to try a probe on; by default four, evenly spaced.",
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_removed(cls, settings: object) -> object:
        if isinstance(settings, dict):
            scorer = settings.get("scorer")
            if "auditor" in settings or scorer == "auditor":
                raise ValueError(_NO_UNTRAINED_JUDGE)
            if scorer in ("probe", "both"):
                raise ValueError(
                    f"the scorer `{scorer}` has been removed. Leave probes.scorer out: the default, "
                    "`combined`, reads the probe too"
                )
        return settings


class CalibrationConfig(Section):
    recall: float = Field(
        default=_GATE.recall,
        gt=0,
        lt=1,
        description="The target recall: the share of would-be successes to keep.",
    )
    method: Method = Field(
        default="expected",
        description="How the [threshold is set](calibration.md): `expected` meets the target on average, "
        "`certified` meets it with probability 1 - `calibration.delta`, and `paper` is the published "
        "search.",
    )
    delta: float = Field(
        default=_GATE.delta,
        gt=0,
        lt=1,
        description="With the method `certified`: the allowed chance of missing the target.",
    )
    cost: Cost = Field(
        default=_GATE.cost,
        description="Which tokens to save: `generated`, or `total`, which counts prefill too.",
    )
    promise: Promise = Field(
        default="new_tasks",
        description="What the recall is promised for: `new_tasks` that calibration never saw, or new "
        "episodes from the same `pool` of tasks. With `pool` each task is drawn independently; with "
        "`new_tasks` they are drawn in shuffled passes.",
    )
    episodes: int = Field(
        default=1000,
        ge=1,
        description="How many episodes `doomcut run` collects without aborts, to fit and calibrate on.",
    )
    calibrate_share: float = Field(
        default=0.35,
        gt=0,
        description="With the methods `certified` and `paper`: the share of `calibration.episodes` in the "
        "calibration part. Under `expected`, all that is not held out both fits and calibrates.",
    )
    test_share: float = Field(
        default=0.25, ge=0, description="The share of `calibration.episodes` held out to measure the result."
    )
    splits: int = Field(
        default=5, ge=1, description="How many random splits the report's evaluation repeats."
    )

    @model_validator(mode="after")
    def _leaves_some_to_fit(self) -> Self:
        if self.calibrate_share + self.test_share >= 1:
            raise ValueError("calibrate_share and test_share must leave some episodes to fit on")
        return self


class TrainingConfig(Section):
    guarantee: Guarantee = Field(
        default=_GATE.guarantee,
        description="`anytime` keeps a lower bound on the whole run's recall above the target; `expected` "
        "only steers towards the target.",
    )
    max_staleness: int = Field(
        default=0,
        ge=0,
        description="How many batches may start running before the previous one has been trained on.",
    )
    window: int = Field(
        default=_GATE.window, ge=32, description="How many of the latest episodes the scorer is fitted on."
    )
    refit_every: int = Field(
        default=_GATE.refit_every,
        ge=1,
        description="Episodes between fits of the scorer; fewer early in a run.",
    )
    log_all: bool = Field(
        default=_GATE.log_all,
        description="Have TRL and verl log all of doomcut's metrics, and not only those under `verdict/`.",
    )
    sleep: bool = Field(default=False, description="Free the workers' GPU memory while the trainer works.")
    baseline: Baseline = Field(
        default=_GATE.baseline,
        description="What a reward is compared with: the gate's forecast before each `turn`, or the mean of "
        "the other episodes of its `group`.",
    )
    stopping: Stopping = Field(
        default=_GATE.stopping,
        description="`gradual` lowers a flagged episode's chance of running on turn by turn. `one_coin` "
        "makes one random draw at the flag, between an abort and an audit, and saves as many tokens as the "
        "recall allows.",
    )
    choose_tasks: bool = Field(
        default=_GATE.choose_tasks,
        description="Pass over most groups of tasks whose rewards hardly vary, and run other tasks instead.",
    )
    skip_below: float = Field(
        default=_GATE.skip_below,
        ge=0,
        description="Let the learner skip, at random, an episode's last turns if their advantages are below "
        "this share of the reward gap between success and failure. 0 turns it off.",
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_removed(cls, settings: object) -> object:
        if isinstance(settings, dict) and "estimator" in settings:
            raise ValueError(
                "the setting `estimator` has been removed, since `drop` and `zero` bias the gradient. Leave "
                "it out: advantages are always the unbiased ones"
            )
        return settings

    @model_validator(mode="after")
    def _sleeps_or_runs_ahead(self) -> Self:
        if self.sleep and self.max_staleness:
            raise ValueError(
                "workers cannot both sleep while the trainer works and run batches ahead of it; "
                "unset sleep or max_staleness"
            )
        return self
