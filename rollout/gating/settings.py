"""A gate's settings."""

from typing import Literal

from pydantic import BaseModel, Field

from ...calibration.methods.online import Guarantee
from ...calibration.types import Cost
from ..types import Mode


class Settings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    recall: float = Field(default=0.9, gt=0, lt=1)
    """The share of the would-be successes to keep."""
    seed: int = Field(default=0, ge=0)
    success_at: float = 1.0
    """The least reward that counts as a success."""
    audit_probability: float = Field(default=0.1, ge=0, le=1)
    """The chance that a flagged episode runs on. An online gate audits more while it has few successes."""
    mode: Mode = "abort"
    guarantee: Guarantee = "anytime"
    delta: float = Field(default=0.05, gt=0, lt=1)
    """The chance that the guarantee fails."""
    scorer: Literal["auto", "behaviour", "probe", "both", "combined"] = "auto"
    cost: Cost = "generated"
    window: int = Field(default=2048, ge=32)
    """The latest episodes, which an online gate fits on."""
    refit_every: int = Field(default=512, ge=1)
