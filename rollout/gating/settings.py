"""Defines a gate's settings."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from ...calibration.types import Cost
from ...probes import ScorerKind
from .budget import Guarantee
from .types import Aim, Baseline, Mode, Stopping

COLLECTION_DEFAULTS = {"audit_probability": 0.002, "window": 8192}
"""A collection's audits correct no gradient, and its old episodes stay true, since its policy is fixed."""


class Settings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The keyword arguments of `Gate`, `Gate.fit` and `Gate.load`.

    A frozen gate ignores `guarantee` and the fields from `window` on. It acts as with `baseline="group"` and
    `stopping="one_coin"`, and skips nothing. [Advantages](advantages.md) explains the last four fields.
    """

    recall: float = Field(default=0.9, gt=0, lt=1)
    """The target: the share of the would-be successes to keep."""
    aim: Aim = "training"
    """`training` keeps the recall. `collection` [maximises the successes for each token](#collection)."""
    seed: int = Field(default=0, ge=0)
    """With the same episodes in the same order, a seed that you give [repeats a run exactly](#refits)."""
    success_at: float = 1.0
    """The least reward that counts as a success. Rewards may be any real numbers. If you leave it out, an
    online gate [counts partial credit](#partial-credit)."""
    audit_probability: float = Field(default=0.1, ge=0, le=1)
    """The least chance that a flagged episode runs on. An online gate audits more at first, and refuses 0."""
    mode: Mode = "abort"
    """`abort` stops episodes, `shadow` flags them but stops none, and `off` does not score them."""
    guarantee: Guarantee = "anytime"
    """`anytime` [guarantees the recall](#the-online-guarantee). `expected` only steers towards it."""
    delta: float = Field(default=0.05, gt=0, lt=1)
    """The chance that the guarantee, or the method `certified`, fails."""
    scorer: Literal["auto"] | ScorerKind = "auto"
    """Which [scorer](scorers.md) to fit. `auto` is `combined`, or `stack` for the published method."""
    cost: Cost = "generated"
    """The tokens to save: `generated`, or `total` for prompt tokens too."""
    log_all: bool = False
    """Whether TRL and verl log [all of the metrics](metrics.md), and not only those of the verdict."""
    window: int = Field(default=2048, ge=32)
    """How many of the latest episodes the scorer is refitted on, within [limits on memory](#refits)."""
    refit_every: int = Field(default=512, ge=1)
    """The number of episodes between refits. Early in a run, refits come sooner."""
    baseline: Baseline = "turn"
    """What the reward is compared with: the gate's forecast before each turn (`turn`), or the mean of the
    group's other episodes, as in RLOO (`group`)."""
    stopping: Stopping = "gradual"
    """`gradual` lowers a flagged episode's chance of going on turn by turn. `one_coin` makes one random draw
    at the flag, between abort and audit."""
    choose_tasks: bool = True
    """Whether `wants` may [pass over groups](advantages.md#choosing-tasks) of tasks that teach little."""
    skip_below: float = Field(default=0.2, ge=0)
    """The training pass may skip an episode's last turns if their advantages are under this share of the
    gap between success and failure. 0 turns that off."""

    @model_validator(mode="before")
    @classmethod
    def _use_defaults_of_aim(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and settings.get("aim") == "collection":
            return COLLECTION_DEFAULTS | settings
        return settings
