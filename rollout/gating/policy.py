"""Turns a checkpoint into a forecast, and a forecast into a chance of going on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from ...calibration import Cascade
from ...calibration.priority import TOKEN_CAP, Priority
from ...probes import Scorer
from ...probes.combined import LIMITS, Combined, simple_counts
from ...probes.features import OWN_SIGNAL, TEXT_FEATURES
from ...probes.history import History, Past
from . import migrations
from .collecting import CollectionRule, rule_inputs
from .types import ANY_LAYER, Checkpoint, Forecast

SCORE = OWN_SIGNAL + "score"


class Forecaster(BaseModel, frozen=True):
    """Forecasts an episode's reward, and the priority of aborting it, from a scorer's output."""

    scorer: Scorer | None
    """Without a scorer, the caller supplies the signal `score`."""
    priority: Priority | None = None
    """Turns plain scores into priorities. `combined` needs none, since it forecasts its own."""
    by_score: bool = False
    """Whether the score itself is the priority, as in the published method."""
    characters: bool = False
    """Whether the scorer was fitted on counts of characters, for want of tokens."""
    plain: bool = False
    """Whether the scorer was fitted on plain text, for want of messages."""
    failure_reward: float = 0.0
    success_reward: float = 1.0
    """These two mean rewards turn a chance of failure into a forecast of the reward."""

    # Only an online gate's refit sets the fields from here on.
    failure_variance: float = 0.0
    success_variance: float = 0.0
    """The variance of the reward among the failures, and among the successes."""
    log_variance: tuple[float, ...] | None = None
    """With partial credit: a linear model of the reward's variance, on the scorer's inputs and a constant."""
    dispersion: float = 1.0
    """With partial credit: the variance before the first turn, over what rewards of 0 and 1 would have."""
    success_rate: float | None = None
    within_groups: float = 1.0
    """The share of the first forecast's error that differs between the episodes of a group."""
    best_threshold: float | None = None
    """For gradual stopping: the threshold at which the gradient's variance times its cost is least."""
    has_both_outcomes: bool = True
    """Whether it was fitted on both successes and failures. If not, it forecasts one reward for all."""
    collection_rule: CollectionRule | None = None
    """In a gate that is aimed at collection, this gives the priority."""

    @classmethod
    def of(cls, cascade: Cascade) -> Self:
        default_rewards = (0.0, cascade.conditions.get("env.success_reward", 1.0))
        failure_reward, success_reward = cascade.rewards or default_rewards
        return cls(
            scorer=scorer_of(cascade) if cascade.scorer else None,
            priority=cascade.priority,
            by_score=cascade.by_score,
            characters=cascade.conditions.get("tokens") == "characters",
            failure_reward=failure_reward,
            success_reward=success_reward,
        )

    @property
    def layer(self) -> int | None:
        return self.scorer.layer if self.scorer else None

    @property
    def combined(self) -> Combined | None:
        return self.scorer.combined if self.scorer else None

    @cached_property
    def signals(self) -> tuple[str, ...]:
        """The numbers that it needs of a checkpoint, beside the hidden state at `layer`."""
        return self.scorer.features if self.scorer else (SCORE,)

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        """Name what keeps it from scoring a checkpoint, in the words of `Session.check`."""
        for name in self.signals:
            if name not in checkpoint.signals:
                return "logprobs=" if "logprob" in name else f"a finite {name.removeprefix(OWN_SIGNAL)}="
        if self.scorer and self.scorer.probe:
            width = self.scorer.probe.matrix.shape[1] - 1
            if self._activation(checkpoint).size != width:
                source = f", from layer {self.layer}" if self.layer else ""
                return f"a finite activation= of width {width}{source}"
        if self.combined and checkpoint.text is None:
            return "the episode's text"
        if checkpoint.characters != self.characters and (self.priority or "reply_tokens" in self.signals):
            return "replies without counts of tokens" if self.characters else "tokens="
        if checkpoint.plain != self.plain and "errors" in self.signals:
            return "plain text, as it was fitted on" if self.plain else "messages, as it was fitted on"
        return None

    def start_forecast(self, past: Past) -> tuple[float, float]:
        """Return the mean and the variance of the reward before the first turn, from the task's history."""
        failure = 1 - (past.successes + (self.success_rate or 0.5)) / (past.episodes + 1)
        return self.reward(failure), self.variance(failure)

    def forecast(
        self, checkpoint: Checkpoint, past: Past, earlier_scores: Sequence[float] = (), memory: float = 0.0
    ) -> Forecast:
        """Forecast from a checkpoint that lacks nothing, and the `memory` of the episode's last forecast."""
        if self.combined and checkpoint.text:
            memory = self.combined.remember(checkpoint.text, memory)
        inputs = self._inputs(checkpoint, past, memory) if self.combined and checkpoint.text else None
        score, priority = self._score(checkpoint, inputs)
        if self.priority:
            scores = np.array([[*earlier_scores, score]])
            tokens = np.zeros_like(scores)
            tokens[0, -1] = checkpoint.tokens  # a priority reads only their running total
            priority = float(self.priority(scores, tokens)[0, -1])
        if self.collection_rule and checkpoint.text:
            text_features = dict(zip(TEXT_FEATURES, checkpoint.text.features, strict=True))
            inputs = rule_inputs(checkpoint.signals | text_features, past, failure=score, priority=priority)
            priority = self.collection_rule.priority(inputs)
        failure = min(1.0, max(0.0, score))  # a caller's own score need not be a probability
        variance = self.variance(failure)
        if self.log_variance and inputs is not None:
            variance = math.exp(inputs @ self.log_variance[:-1] + self.log_variance[-1])
        return Forecast(
            score=score,
            reward=self.reward(failure),
            variance=variance,
            priority=float(priority + self.priority_shift(failure, variance)),
            memory=memory,
        )

    def reward(self, failure: Any) -> Any:
        """Return the reward's mean, from a chance of failure or an array of them."""
        return self.success_reward + failure * (self.failure_reward - self.success_reward)

    def variance(self, failure: Any) -> Any:
        """Return the reward's variance, from a chance of failure or an array of them."""
        between = self.dispersion * failure * (1 - failure) * (self.success_reward - self.failure_reward) ** 2
        return between + failure * self.failure_variance + (1 - failure) * self.success_variance

    def priority_shift(self, failure: Any, variance: Any) -> Any:
        """Return what makes a priority weigh an abort against what is left to learn.

        A scorer's priority is log(cost / the chance of success). In training, what an abort risks is
        the variance of the reward, since an episode whose end is certain teaches nothing.
        """
        if self.best_threshold is None:
            return 0 * failure
        success = 1 - failure + 1e-12
        to_learn = variance / ((self.success_reward - self.failure_reward) ** 2 + 1e-12)
        to_learn = to_learn + success**2  # this keeps a sure success from being stopped
        return np.log(success / (to_learn + 1e-12))

    def cause(self, checkpoint: Checkpoint, past: Past, memory: float) -> str:
        """Say why a checkpoint was flagged, where the scorer can tell. `memory` is that of its forecast."""
        if self.priority == TOKEN_CAP:
            return LIMITS["token_cap"]
        if not (self.combined and checkpoint.text):
            return ""
        if self.combined.ranking != "forecast" and not self.by_score:
            return LIMITS[self.combined.ranking]
        return self.combined.explain(self._inputs(checkpoint, past, memory), checkpoint.text.errors)

    def _score(self, checkpoint: Checkpoint, inputs: np.ndarray | None) -> tuple[float, float]:
        """Return the score, and the scorer's own priority, which for most is the score again."""
        if not self.scorer:
            return checkpoint.signals[SCORE], checkpoint.signals[SCORE]
        combined = self.scorer.combined
        if inputs is None:
            signals = {name: np.array([checkpoint.signals[name]]) for name in self.signals}
            scores = self.scorer.score(np.array([checkpoint.turn]), signals, self._activation(checkpoint))
            return float(scores[0]), float(scores[0])
        assert combined and checkpoint.text
        failure, priority = combined.predict(inputs, turn=checkpoint.turn, tokens=checkpoint.tokens)
        if self.by_score:
            priority = failure
        elif combined.ranking != "forecast":
            errors = checkpoint.text.errors
            counts = simple_counts(tokens=checkpoint.tokens, turn=checkpoint.turn, errors=errors)
            priority = counts[combined.ranking]
        return float(failure), float(priority)

    def _inputs(self, checkpoint: Checkpoint, past: Past, memory: float) -> np.ndarray:
        assert self.scorer and self.scorer.combined and checkpoint.text
        signals = checkpoint.signals
        if self.scorer.probe:
            output = self.scorer.probe.outputs(np.array([checkpoint.turn]), self._activation(checkpoint))
            signals = signals | {"probe": float(output[0])}
        return self.scorer.combined.read_turn(
            turn=checkpoint.turn,
            tokens=checkpoint.tokens,
            signals=signals,
            text=checkpoint.text,
            past=past,
            memory=memory,
        )

    def _activation(self, checkpoint: Checkpoint) -> np.ndarray:
        """Return the `[1, width]` hidden state that the probe reads, or an empty array."""
        states = checkpoint.activations
        return np.array([states.get(self.layer or ANY_LAYER, states.get(ANY_LAYER, ()))])


def scorer_of(cascade: Cascade) -> Scorer:
    if cascade.scorer is None:
        raise ValueError(
            "this cascade came from a score table, so it has no probes or other scorer; calibrate on a run"
        )
    return Scorer.model_validate(migrations.scorer(cascade.scorer))


@dataclass(frozen=True)
class Policy:
    """Holds a forecaster and a threshold on its priority. A batch keeps one policy from start to end."""

    forecaster: Forecaster
    cascade: Cascade | None = None
    """A frozen gate's calibrated thresholds."""
    threshold: float = math.inf
    """An online gate's threshold, which is set anew for each batch."""
    gradual: bool = False
    history: History | None = None

    @classmethod
    def of(cls, cascade: Cascade) -> Self:
        forecaster = Forecaster.of(cascade)
        history = forecaster.combined.history if forecaster.combined else None
        return cls(forecaster=forecaster, cascade=cascade, history=history)

    def past(self, task: str, before: int | None = None) -> Past:
        if self.history is None:
            return Past()
        # A cascade's history was complete before any live group began, so none of it need be left out.
        return self.history.of(task, None if self.cascade else before)

    def flags(self, forecast: Forecast, turn: int) -> bool:
        if self.cascade:
            return bool(self.cascade.flags(forecast.priority, turn))
        return forecast.priority > self.threshold

    def chance(self, forecast: Forecast, floor: float) -> float:
        """Return a flagged episode's chance of going on, which is at least `floor`."""
        if not self.gradual:
            return floor
        return float(gradual_chance(forecast.priority, self.threshold, floor))


def gradual_chance(priority: Any, threshold: Any, floor: Any) -> Any:
    """Return the chance of going on, for a priority or an array of them. It is 1 up to the threshold.

    The chance that adds least to the gradient's variance times its cost is proportional to the square root
    of what is left to learn over what is left to pay. A priority is the logarithm of the inverse of that.
    """
    return np.maximum(floor, np.exp(np.clip(np.subtract(threshold, priority), -100, 0) / 2))


def group_discount(group_weight: Any) -> Any:
    """Return what to take off a priority in a group of this weight, or in an array of such groups.

    The best chance of running a turn is the same however it is reached. A group that ran with a chance of
    one in four has spent that much of it already, so its episodes are aborted later than those of others.
    """
    return 2 * np.log(np.maximum(1, group_weight))


def threshold_flagging(share: float, successes: np.ndarray) -> float:
    """Return the lowest threshold that flags at most this share of the successes.

    `successes` is `[successes, 2]`: each one's highest priority, and how many episodes it stands for.
    """
    priorities, weights = successes[np.argsort(-successes[:, 0])].T
    allowed = share * (weights.sum() + 1) - 1  # the 1 stands for the next success
    if allowed < 0 or not len(priorities):
        return math.inf
    flagged = np.searchsorted(weights.cumsum(), allowed, side="right")
    return float(priorities[min(len(priorities) - 1, flagged)])


def threshold_losing(share: float, successes: np.ndarray, *, floor: float, lowest: float) -> float:
    """Return the lowest threshold, from `lowest` up, at which gradual stopping loses at most this share."""
    priorities, weights = successes.T
    allowed = share * (weights.sum() + 1) - 1
    if allowed < 0 or not len(priorities):
        return math.inf
    if (1 - gradual_chance(priorities, lowest, floor)) @ weights <= allowed:
        return lowest
    candidates = np.linspace(max(lowest, priorities.max() - 16), priorities.max(), 64)
    losses = (1 - gradual_chance(priorities, candidates[:, None], floor)) @ weights
    return float(candidates[(losses <= allowed).argmax()])
