"""## The online guarantee

With `guarantee="anytime"`, the recall over the whole run stays at or above the target after every batch, with
probability 1 - `delta`, however the policy drifts. This says nothing about one step, or one kind of task.
With `guarantee="expected"`, the gate only steers its threshold by the audits' estimate of the recall. Nothing
is guaranteed, and aborts start sooner.

The target allows `successes * (1 - recall) / recall` lost successes. From the audits, the gate keeps an upper
bound on how many it has lost (a mixture of martingales). The difference is the *abort budget*: a batch may
make that many aborts, as if each lost a success, and its further flagged episodes run on. While the budget is
small, the gate audits more often than `audit_probability`. A large batch needs a large budget, so it takes
longer to warm up.

In your own loop, a batch is about as many sessions as run at once, and has one fixed scorer and threshold. A
slow episode holds up no other, unless it is an audit: until that ends, later aborts count as lost successes.
A session that outlasts 32 later batches runs on without scores, and is counted in `episodes/lost` until it
finishes.
"""

import math
import sys
from abc import abstractmethod
from collections import deque
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, JsonValue

from ...calibration import Cascade
from ...calibration.methods.expected import ThresholdRule
from ...calibration.methods.gradual import steered_ramp
from ...calibration.methods.online import RecallBudget, steered_threshold
from ...probes.history import History, Past, StoredHistory
from ..types import Metrics, Terms
from .accounts import Accounts
from .dataset import Example
from .payoff import Payoff
from .predictor import Predictor
from .refitting import Refit
from .rule import Rule
from .settings import Settings

LEAST_OF_EACH_OUTCOME = 20
"""Episodes of more than one turn, before a scorer is fitted."""
RECENT_SUCCESSES = 500
"""Those that the threshold is set on."""
WINDOWS_BETWEEN_SURVEYS = 4
PERIOD = 512
"""Sessions that name no group, and start within so many of each other, may be of one."""


class Controller(BaseModel):
    """Issues the rule for each batch of episodes, and observes how they end."""

    format_version: int = 3
    settings: Settings = Settings()
    accounts: Accounts = Accounts()
    payoff: Payoff = Payoff()
    next_visit: int = 0

    @abstractmethod
    def open(self, episodes: int, concurrent: int = 1) -> Rule:
        """The rule for a batch, of which `concurrent` may be out at a time."""

    def preview(self) -> Rule:
        """The rule that the next batch would get. Nothing changes."""
        return self.open(1)

    def observe(self, rule: Rule | None, example: Example) -> None:
        """`rule` is the one that scored it, if that is still known."""
        self.accounts.add(example)
        self.payoff.add(example)

    def close(self, rule: Rule) -> None:
        """Batches are closed in the order in which they were opened."""

    def metrics(self) -> Metrics:
        return self.accounts.metrics() | self.payoff.metrics() | {"recall/bound": None, "gate/fits": 0}

    def detached(self) -> Self:
        """A copy that later episodes do not change."""
        parts = {name: getattr(self, name).model_copy(deep=True) for name in ("accounts", "payoff")}
        return self.model_copy(update=parts)

    def state_dict(self) -> dict[str, JsonValue]:
        self.payoff.flush()
        return self.model_dump(mode="json")


class FrozenController(Controller):
    """One calibrated cascade, for ever."""

    cascade: Cascade

    def open(self, episodes: int, concurrent: int = 1) -> Rule:
        predictor, limits, settings = Predictor.of(self.cascade), self.cascade.rule, self.settings
        if isinstance(limits, ThresholdRule):
            thresholds = (limits.threshold,)
        else:
            by_turn = (*(limits.thresholds if limits else ()), None)
            thresholds = tuple(math.inf if limit is None else limit for limit in by_turn)
        aborts, scored = settings.mode == "abort" and settings.audit_probability < 1, settings.mode != "off"
        layer, text = predictor.layer if scored else None, bool(predictor.combined)
        terms = Terms(0, scored, aborts, layer, (), predictor.characters, text=text)
        return Rule(terms, predictor, thresholds, settings.audit_probability, math.inf if aborts else 0)


class OnlineController(Controller, arbitrary_types_allowed=True):
    """It starts in shadow mode, refits on the latest episodes, and spends a budget of lost successes."""

    budget: RecallBudget = Field(validation_alias=AliasChoices("budget", "controller"))
    predictor: Predictor | None = None
    peaks: list[tuple[float, float]] = []
    """Each recent success's highest priority, and its weight."""
    layer: int | None = None
    """The one layer that is kept. None during a survey, which keeps all until they fill the window."""
    fits: int = 0
    next_fit: int = 0
    next_survey: int = 0
    """Both in episodes."""
    next_rule: int = 0
    period: int = 0
    next_period: int = PERIOD
    """In sessions started."""
    history: StoredHistory = Field(default_factory=History)
    window: deque[Example] = Field(default_factory=deque, exclude=True)

    @property
    def controller(self) -> RecallBudget:
        """The budget, by its name in format version 1."""
        return self.budget

    def open(self, episodes: int, concurrent: int = 1) -> Rule:
        mode, predictor, number = self.settings.mode, self.predictor, self.next_rule
        self.next_rule += 1
        if self.accounts.episodes >= self.next_survey:
            self.layer = None
        grant = self.budget.grant(episodes, concurrent)
        if self.next_visit >= self.next_period:
            self.period, self.next_period = self.period + 1, self.next_visit + PERIOD
        keep = () if self.layer is None else (self.layer,)
        terms = Terms(number, keep=keep, text=self._reads_text, period=self.period)
        if predictor is None or mode == "off":
            note = (
                f"The gate is still learning. It needs {LEAST_OF_EACH_OUTCOME} failures and as many "
                f"successes (rewards of at least {self.settings.success_at:g}), each of more than one turn."
            )
            terms = terms if mode == "off" else replace(terms, note=note)
            return Rule(terms, None, (math.inf,), grant.audit_probability, 0, grant)
        settings, peaks, ramp = self.settings, np.reshape(self.peaks, (-1, 2)), None
        threshold = steered_threshold(peaks, grant.flag_share)
        if settings.stopping == "gradual" and predictor.ramp is not None:
            least = self.budget.audit_probability
            ramp = steered_ramp(peaks, grant.flag_share * (1 - min(least, 0.5)), least, predictor.ramp)
        aborts = grant.aborts if mode == "abort" and grant.audit_probability < 1 else 0
        gap = abs(predictor.success_reward - predictor.failure_reward)
        skip_below = settings.skip_below * gap * predictor.within_groups**0.5
        terms = replace(terms, scored=True, aborts=aborts > 0, layer=predictor.layer)
        terms = replace(terms, gradual=ramp is not None, skip_below=skip_below)
        terms = replace(terms, within_groups=predictor.within_groups)
        # A count, such as a token cap, has no value before the first turn.
        by_forecast = bool(
            predictor.usual and predictor.combined and predictor.combined.ranking == "forecast"
        )
        return Rule(
            *(terms, predictor, (threshold,), grant.audit_probability, aborts, grant),
            history=self.history if predictor.combined else None,
            ramp=ramp,
            baselines=settings.baseline == "turn" and predictor.usual is not None,
            skips_tasks=settings.skip_tasks and by_forecast,
        )

    def preview(self) -> Rule:
        return self.model_copy(update={"budget": self.budget.model_copy(deep=True)}).open(1)

    def detached(self) -> Self:
        copy = super().detached()
        copy.budget, copy.window = self.budget.model_copy(deep=True), deque(self.window)
        copy.history = self.history.copy()
        return copy

    @property
    def _reads_text(self) -> bool:
        fitted = bool(self.predictor and self.predictor.combined)
        return self.settings.mode != "off" and (fitted or self.settings.scorer in ("auto", "combined"))

    def observe(self, rule: Rule | None, example: Example) -> None:
        super().observe(rule, example)
        outcome = example.outcome
        self.budget.successes += bool(outcome.success)
        if self._reads_text and (group := example.group) is not None:
            before = group if example.before is None else example.before
            example = example._replace(past=self.history.of(outcome.task, before))
            if added := _as_past(example):
                self.history.add(outcome.task, group, added)
        if rule and rule.predictor and outcome.success:
            peak = -sys.float_info.max if example.peak is None else example.peak  # nothing can flag it
            self.peaks = [*self.peaks[1 - RECENT_SUCCESSES :], (peak, outcome.weight)]
        if outcome.reward is None or not outcome.turns or self.settings.mode == "off":
            return
        self.window.append(self.slimmed(example))
        while len(self.window) > self.settings.window:
            self.window.popleft()

    def close(self, rule: Rule) -> None:
        """An audit that is not known to have failed counts as a success."""
        assert rule.grant
        tally = rule.tally
        grant = replace(rule.grant, episodes=max(1, tally["episodes"]))
        running = tally["audits"] - tally["ended_audits"]
        self.budget.settle(grant, 0, tally["flags"], tally["aborts"], running, rule.survivors)

    def due_fit(self) -> list[Example] | None:
        """The examples to `refit` on, if it is time. Give the result to `adopt`."""
        seen = self.accounts.episodes
        if seen < self.next_fit:
            return None
        outcomes = [
            each.outcome.success for each in self.window if each.checkpoints and each.outcome.turns > 1
        ]
        if min(outcomes.count(True), outcomes.count(False)) < LEAST_OF_EACH_OUTCOME:
            self.next_fit = seen + len(outcomes) // 100  # so that a long wait costs little
            return None
        self.next_fit = seen + min(seen, self.settings.refit_every)
        return list(self.window)

    def adopt(self, fit: Refit, surveyed: bool) -> None:
        """`surveyed` is what `survey_done` was when the fit began."""
        self.predictor, peaks, layer = fit
        self.peaks, self.fits = peaks[-RECENT_SUCCESSES:], self.fits + 1
        if surveyed:
            self.layer = layer
            self.window = deque(map(self.slimmed, self.window))
            self.next_survey = self.accounts.episodes + WINDOWS_BETWEEN_SURVEYS * self.settings.window

    @property
    def survey_done(self) -> bool:
        layers = [len(each.checkpoints[0].activations) for each in self.window if each.checkpoints]
        return len(self.window) == self.settings.window and min(layers, default=0) > 1

    def metrics(self) -> Metrics:
        budget, bounded = self.budget, self.budget.guarantee == "anytime"
        bound = budget.recall_at(budget.lost_bound) if bounded else None
        return super().metrics() | {"recall/bound": bound, "gate/fits": self.fits}

    def slimmed(self, example: Example) -> Example:
        """Without the scores, and without the activations that no fit will read."""

        def kept(states: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
            if self.settings.scorer == "behaviour":
                return {}
            return {self.layer: states[self.layer]} if self.layer in states else states

        checkpoints = [each._replace(activations=kept(each.activations)) for each in example.checkpoints]
        return example._replace(checkpoints=checkpoints, scores=[])


def _as_past(example: Example) -> Past | None:
    """An aborted episode counts by its forecast. Without it, a task's few survivors would speak for all."""
    outcome = example.outcome
    if outcome.aborted and outcome.turns:
        scores = [score for score in example.scores if score is not None]
        return Past(1, 1 - scores[-1] if scores else 0)
    return (
        None if outcome.success is None else Past(1, int(outcome.success), 1, outcome.tokens, outcome.turns)
    )
