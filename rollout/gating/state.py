"""Defines all that a gate knows, in the form in which it is saved and sent to other processes."""

from uuid import uuid4

from pydantic import BaseModel, Field

from ...calibration import Cascade
from ...probes.history import History, StoredHistory
from .accounts import Accounts
from .answers import Answers, StoredAnswers
from .budget import RecallBudget
from .choice import TaskChoice
from .payoff import Payoff
from .policy import Forecaster
from .refitting import Refit
from .settings import Settings
from .timing import StepLog
from .window import LEAST_OF_EACH_OUTCOME, Window

DEFAULT_GROUP_SIZE = 512
"""Sessions that name no group may be of one group if they start within this many of each other."""


class GateState(BaseModel, arbitrary_types_allowed=True):
    format_version: int = 4
    identity: str = Field(default_factory=lambda: uuid4().hex)
    ancestors: list[str] = []
    """Each load makes a new identity. A save may replace only a gate with its own, or with one of these."""
    settings: Settings = Settings()
    given: list[str] = []
    """The settings that the user has named, as opposed to those that are at their defaults."""
    accounts: Accounts = Accounts()
    payoff: Payoff = Payoff()
    step_log: StepLog = StepLog()
    aborts_paused_until: int = 0
    """The count of episodes until which nothing is aborted, because aborts were not paying."""
    next_visit: int = 0
    highest_visit: int | None = None
    """The highest visit that an episode has had. Names up to it may have been used."""
    next_serial: int = 0
    """This count makes the draws of names that are used again differ."""
    cascade: Cascade | None = None
    """A gate with a cascade is frozen. It never refits, and uses none of the fields below."""

    budget: RecallBudget = RecallBudget()
    next_batch: int = 0
    forecaster: Forecaster | None = None
    success_priorities: list[tuple[float, float]] = []
    """For each recent success, its highest priority and how many episodes it stands for."""
    history: StoredHistory = Field(default_factory=History)
    choice: TaskChoice = TaskChoice()
    answers: StoredAnswers = Field(default_factory=Answers)
    default_group: int = 0
    next_default_group_at: int = DEFAULT_GROUP_SIZE
    """The visit from which the next default group begins."""
    window: Window = Field(default_factory=Window, exclude=True)
    """The latest episodes, which the next scorer is fitted on."""
    fits: int = 0
    next_fit_at: int = 0
    fitted_rarer_outcomes: int = LEAST_OF_EACH_OUTCOME
    """The window's `rarer_outcomes` at the last refit."""
    waiting_refit: Refit | None = None
    """In a saved gate: a refit that has ended, and is not yet due."""
    adopt_refit_at: int = 0
    kept_layer: int | None = None
    """The one layer whose hidden states the window keeps. While this is None, it keeps all of them."""
    keeps_states: bool = True
    """This is false while the window keeps no hidden states, because they added nothing to the text."""
    compare_layers_at: int = 0
    """This, `next_fit_at` and `adopt_refit_at` are counts of episodes."""

    @property
    def aborts_are_paused(self) -> bool:
        return self.accounts.episodes < self.aborts_paused_until

    @property
    def may_abort(self) -> bool:
        return self.settings.mode == "abort" and not self.aborts_are_paused

    @property
    def counts_partial_credit(self) -> bool:
        """Whether a reward between 0 and 1 counts as part of a success, unless its episode says otherwise."""
        return self.cascade is None and self.settings.aim == "training" and "success_at" not in self.given
