"""A gate's settings."""

from typing import Literal

from pydantic import BaseModel, Field

from ...calibration.methods.online import Guarantee
from ...calibration.types import Cost
from ..types import Baseline, Mode, Stopping


class Settings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    recall: float = Field(default=0.9, gt=0, lt=1)
    """The share of the would-be successes to keep."""
    seed: int = Field(default=0, ge=0)
    success_at: float = 1.0
    """The least reward that counts as a success."""
    audit_probability: float = Field(default=0.1, ge=0, le=1)
    """The least chance that a flagged episode runs on. An online gate raises it while successes are few."""
    mode: Mode = "abort"
    guarantee: Guarantee = "anytime"
    delta: float = Field(default=0.05, gt=0, lt=1)
    """The chance that the guarantee fails."""
    scorer: Literal["auto", "behaviour", "probe", "both", "combined"] = "auto"
    cost: Cost = "generated"
    window: int = Field(default=2048, ge=32)
    """The latest episodes, which an online gate fits on."""
    refit_every: int = Field(default=512, ge=1)
    baseline: Baseline = "turn"
    """From here on, for an online gate alone. A frozen one has `group`, `one_coin` and no skips."""
    stopping: Stopping = "gradual"
    skip_tasks: bool = True
    """Whether `check_start` may stop an episode, if its task's history says that it has little to teach."""
    stop_successes: bool = False
    """Whether an episode may be stopped for being sure to succeed. Each such stop spends recall."""
    skip_below: float = Field(default=0.2, ge=0)
    """Advantages under this share of the gap between success and failure are kept only by chance."""
