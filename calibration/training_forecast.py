"""Holds what an online gate, and the simple rules beside it, would do to a training run.

Every figure is a ratio to plain RLOO without aborts, on the same episodes. `rollout/forecasting` works them
out.
"""

from typing import Literal

from pydantic import BaseModel

TrainingRule = Literal["gate", "baseline_only", "token_cap", "error_count", "dynamic_sampling"]
"""`gate` is the online gate as it was set. `baseline_only` has the same forecasts as baselines, and no
aborts, which is about what `audit_probability=1` gives."""

Interval = tuple[float, float]
"""A 95% interval, from resampling the logs' tasks."""


class RuleFigures(BaseModel, frozen=True):
    """What one rule does to a run."""

    rule: TrainingRule
    biased: bool
    """Whether its mean gradient differs from plain RLOO's. If so, its `gain` is not that of the same goal.

    A limit turns long successes into failures, which changes the gradient's direction. Dynamic sampling
    changes only its length.
    """
    limit: int | None = None
    """For a cap or an error limit: an episode is stopped after the turn that takes its count above this."""
    tokens: float
    """The generated tokens."""
    tokens_interval: Interval
    longest: float
    """The tokens of a step's longest episode, for which a synchronous trainer waits."""
    learner_tokens: float
    """The generated tokens that the training pass still reads."""
    recall: float | None
    """The share of the successes that are kept, or None if there are none."""
    variance: float | None
    """The gradient's variance, if every token adds equal noise. None if plain RLOO has no gradient."""
    gain: float | None
    """1 over `variance` times `tokens`. Above 1, the same tokens give a less noisy gradient."""
    gain_interval: Interval | None


class RunFigures(BaseModel, frozen=True):
    """What each rule does to a run, counted from its first step and so with the gate's warm-up."""

    episodes: int
    simulated: int
    """How many of the `episodes` were simulated. They follow the logged ones."""
    steps: int
    success_rate: float
    equal_groups: float | None
    """The share of the groups whose rewards are all equal, or None if every group has one episode."""
    first_abort: int | None
    """The number, from 1, of the first episode that the gate aborted."""
    rows: list[RuleFigures]
    """The gate comes first. A rule that could stop nothing in this run has no row."""
    baseline_gain: float | None
    """What the baseline for each turn earns without aborts."""
    abort_gain: float | None
    """What aborts earn on top of that. The gate's `gain` is the product of the two."""
    abort_gain_interval: Interval | None

    def row(self, rule: TrainingRule) -> RuleFigures | None:
        return next((row for row in self.rows if row.rule == rule), None)

    @property
    def gate(self) -> RuleFigures:
        return self.rows[0]


class TrainingForecast(BaseModel, frozen=True):
    recall: float
    """The target that the gate and the two limits were set to."""
    has_steps: bool
    """Whether the logs gave the steps. If not, their groups were dealt into steps in a random order."""
    logged: RunFigures
    """The replay of the logs alone."""
    longer: RunFigures | None
    """The logs followed by simulated steps, or None if the logs were long enough."""
    revisit_share: float
    """The share of the simulated groups that go back to a known task. The others are of new tasks."""

    @property
    def run(self) -> RunFigures:
        """The figures for the whole length that was asked for."""
        return self.longer or self.logged
