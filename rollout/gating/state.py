"""Defines all that a gate knows, in the form in which it is saved and sent to other processes."""

from collections import deque

from pydantic import BaseModel, Field

from ...calibration import Cascade
from ...probes.history import History, StoredHistory
from .accounts import Accounts, Payoff
from .budget import RecallBudget
from .examples import Example
from .policy import Forecaster
from .settings import Settings

DEFAULT_GROUP_SIZE = 512
"""Sessions that name no group may be of one group if they start within this many of each other."""


class GateState(BaseModel, arbitrary_types_allowed=True):
    format_version: int = 4
    settings: Settings = Settings()
    accounts: Accounts = Accounts()
    payoff: Payoff = Payoff()
    next_visit: int = 0
    cascade: Cascade | None = None
    """A gate with a cascade is frozen. It never refits, and uses none of the fields below."""

    budget: RecallBudget = RecallBudget()
    next_batch: int = 0
    forecaster: Forecaster | None = None
    success_priorities: list[tuple[float, float]] = []
    """For each recent success, its highest priority and how many episodes it stands for."""
    history: StoredHistory = Field(default_factory=History)
    default_group: int = 0
    next_default_group_at: int = DEFAULT_GROUP_SIZE
    """The visit from which the next default group begins."""
    window: deque[Example] = Field(default_factory=deque, exclude=True)
    """The latest episodes, which the next scorer is fitted on."""
    fits: int = 0
    next_fit_at: int = 0
    kept_layer: int | None = None
    """The one layer whose hidden states the window keeps. While this is None, it keeps all of them."""
    compare_layers_at: int = 0
    """This and `next_fit_at` are counts of episodes."""
