"""A predictor forecasts an episode's reward and remaining cost."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel

from ...calibration import Cascade
from ...calibration.methods.expected import ThresholdRule
from ...calibration.priority import NO_TREND, TOKEN_CAP, Priority
from ...probes import Scorer
from ...probes.combined import LIMITS, Combined, Inputs
from ...probes.features import OWN_SIGNAL
from ...probes.history import Past
from ...probes.text import TextRows
from .transcript import ANY_LAYER, Checkpoint

Chance = TypeVar("Chance", float, np.ndarray)

JUDGE, SCORE = OWN_SIGNAL + "judge", OWN_SIGNAL + "score"
START = Checkpoint(0, 0, False, False, {}, {})
"""Before the first reply."""


class Query(NamedTuple):
    """It carries a summary of the episode's earlier scores, so the gate needs no memory of episodes."""

    rule: int
    checkpoint: Checkpoint
    trend: Sequence[float] = NO_TREND
    coin: float | None = None
    """While its chance may still fall: the episode runs on if this is under the chance given."""
    task: str = ""
    before: int | None = None
    """The first group that the task's history must leave out."""
    flagged: bool = False
    chance: float = 1.0
    """That it had of getting so far."""
    audit: int | None = None
    """As in an earlier `Verdict`."""


class Forecast(NamedTuple):
    score: float
    """The chance of failure."""
    reward: float
    remaining: float
    """Tokens still to come; NaN if the predictor has no model of them."""
    priority: float
    """What an abort would gain for what it risks."""
    trend: Sequence[float]
    variance: float = 0.0
    """Of the reward."""


class Reading(NamedTuple):
    """What a scorer makes of some checkpoints, before any `Priority`."""

    scores: np.ndarray
    remaining: np.ndarray
    priorities: np.ndarray
    effects: np.ndarray | None
    """`[checkpoints, inputs]`, from the scorer `combined`."""


class Verdict(NamedTuple):
    forecast: Forecast | None
    flagged: bool = False
    audit_probability: float = 1.0
    problem: str = ""
    """Why there is no forecast."""
    audit: int | None = None
    """If the coin chose an audit: the batch that it is booked to."""
    cause: str = ""
    """Of a first flag, where the scorer can name one."""


class Predictor(BaseModel, frozen=True):
    scorer: Scorer | None
    """Without one, the caller brings the signal `score`."""
    priority: Priority | None
    """Without one, the priority is the scorer's own, or else the score."""
    by_score: bool = False
    """Whether the thresholds are on the score, even if the scorer has a priority."""
    failure_reward: float = 0.0
    success_reward: float = 1.0
    """The mean rewards, which turn a score into a predicted reward."""
    characters: bool = False
    """Whether it was fitted on counts of characters, for want of tokens."""
    plain: bool = False
    """Whether it was fitted on plain text, for want of messages."""
    spreads: tuple[float, float] = (0.0, 0.0)
    """The variance of the reward among failures, and among successes."""
    usual: tuple[float, float] | None = None
    """An online gate's: the success rate, and the part of a first turn's priority that is for its cost."""
    within_groups: float = 1.0
    """As in an `Outcome`."""
    ramp: float | None = None
    """If it was fitted for gradual stopping: the ramp with the least variance times cost."""
    two_sided: bool = False
    """Whether a sure success has as high a priority as a sure failure."""

    @classmethod
    def of(cls, cascade: Cascade) -> Self:
        failure, success = cascade.rewards or (0.0, cascade.conditions.get("env.success_reward", 1.0))
        return cls(
            scorer=scorer_of(cascade) if cascade.scorer else None,
            priority=cascade.rule.priority if isinstance(cascade.rule, ThresholdRule) else None,
            by_score=not isinstance(cascade.rule, ThresholdRule),
            failure_reward=failure,
            success_reward=success,
            characters=cascade.conditions.get("tokens") == "characters",
        )

    @property
    def layer(self) -> int | None:
        return self.scorer.layer if self.scorer else None

    @property
    def combined(self) -> Combined | None:
        return self.scorer and self.scorer.combined

    @cached_property
    def signals(self) -> tuple[str, ...]:
        """The numbers that it needs of a checkpoint, beside the activation at `layer`."""
        return (*self.scorer.features, *[JUDGE] * bool(self.scorer.auditor)) if self.scorer else (SCORE,)

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        """What keeps it from scoring a checkpoint."""
        if missing := [name for name in self.signals if name not in checkpoint.signals]:
            return (
                "logprobs=" if "logprob" in missing[0] else f"a finite {missing[0].removeprefix(OWN_SIGNAL)}="
            )
        if self.scorer and self.scorer.probe and self.layer is not None:
            width = self.scorer.probe.matrix.shape[1] - 1
            if len(self._activation(checkpoint)) != width:
                return f"a finite activation= of width {width}" + (
                    f", from layer {self.layer}" if self.layer else ""
                )
        if self.combined and checkpoint.text is None:
            return "the episode's text"
        if checkpoint.characters != self.characters and (self.priority or "reply_tokens" in self.signals):
            return "replies without counts of tokens" if self.characters else "tokens="
        if checkpoint.plain != self.plain and self.scorer and "errors" in self.signals:
            return "plain text, as it was fitted on" if self.plain else "messages, as it was fitted on"
        return None

    def read(self, checkpoints: Sequence[Checkpoint], episodes: np.ndarray, past: Sequence[Past]) -> Reading:
        """None may lack anything. `episodes` numbers theirs in rising order, and `past` is their tasks'."""
        columns = np.array([[each.signals[name] for name in self.signals] for each in checkpoints])
        turns, tokens = np.array([each[:2] for each in checkpoints]).T
        unknown = np.full(len(turns), np.nan)
        if not (scorer := self.scorer):
            return Reading(columns.ravel(), unknown, columns.ravel(), None)
        probed = columns[:, -1:] if self.layer is None else np.array(list(map(self._activation, checkpoints)))
        if not scorer.combined:
            return Reading(
                scores := scorer.score(turns, columns, probed, self.signals), unknown, scores, None
            )
        signals = dict(zip(self.signals, columns.T, strict=True))
        if scorer.probe:
            signals["probe"] = scorer.probe.logits(turns, probed)
        text = TextRows.of([each.text for each in checkpoints if each.text], episodes)
        found, effects = scorer.combined.forecast(Inputs(turns, tokens, signals, text, np.array(past)))
        priorities = found.failure if self.by_score else found.priority
        return Reading(found.failure, found.remaining, priorities, effects)

    def cause(self, effects: np.ndarray | None) -> str:
        """Why a checkpoint was flagged, from its row of a `Reading`'s effects."""
        if self.priority == TOKEN_CAP:
            return LIMITS["token_cap"]
        if effects is None or not (combined := self.combined):
            return ""
        return (
            combined.signs(effects)
            if self.by_score or combined.ranking == "forecast"
            else LIMITS[combined.ranking]
        )

    def forecast(self, query: Query, past: Past) -> tuple[Forecast, np.ndarray | None]:
        """Also gives the checkpoint's effects, as in a `Reading`. It must lack nothing."""
        checkpoint, trend, scorer = query.checkpoint, query.trend, self.scorer
        if scorer and scorer.combined and checkpoint.text:
            signals, counts = checkpoint.signals, checkpoint[:2]
            if scorer.probe:
                logit = scorer.probe.logits(np.array(counts[:1]), np.array([self._activation(checkpoint)]))
                signals = signals | {"probe": float(logit[0])}
            score, remaining, priority, effects = scorer.combined.step(
                *counts, signals, checkpoint.text, past
            )
            priority = score if self.by_score else priority
        else:
            read, effects = self.read([checkpoint], np.zeros(1), [past]), None
            score, remaining, priority = (float(each[0]) for each in read[:3])
        if self.priority:
            found = self.priority.step(*(np.array([each]) for each in (score, *checkpoint[:2], trend)))
            priority, remaining, trend = (each[0].tolist() for each in found)
        return self._forecast(score, remaining, priority, trend), effects

    def at_start(self, past: Past) -> Forecast:
        """From the task's history alone."""
        success, cost = self.usual or (0.5, 0.0)
        success = (past.successes + success) / (past.episodes + 1)
        return self._forecast(1 - success, math.nan, cost - math.log(success), NO_TREND)

    def variance(self, failure: Chance) -> Chance:
        """Of the reward, from the chance of failure."""
        gap, (low, high) = self.success_reward - self.failure_reward, self.spreads
        return failure * (1 - failure) * gap**2 + failure * low + (1 - failure) * high

    def adjustment(self, failure: Chance) -> Chance | np.ndarray:
        """What to add to a priority, so that it divides by what is left to learn, and not by success."""
        if self.ramp is None and not self.two_sided:
            return 0 * failure
        success, gap = 1 - failure + 1e-12, (self.success_reward - self.failure_reward) ** 2 + 1e-12
        doubt = self.variance(failure) / gap + (1e-12 if self.two_sided else success**2 + 1e-12)
        return np.log(success / doubt)

    def _forecast(self, score: float, remaining: float, priority: float, trend: Sequence[float]) -> Forecast:
        failure = min(1.0, max(0.0, score))
        reward = self.success_reward + failure * (self.failure_reward - self.success_reward)
        priority = float(priority + self.adjustment(failure))
        return Forecast(score, reward, remaining, priority, trend, self.variance(failure))

    def _activation(self, checkpoint: Checkpoint) -> Sequence[float] | np.ndarray:
        return checkpoint.activations.get(self.layer or ANY_LAYER, checkpoint.activations.get(ANY_LAYER, ()))


def scorer_of(cascade: Cascade) -> Scorer:
    if cascade.scorer is None:
        raise ValueError(
            "this cascade came from a score table, so it has no probes or other scorer; calibrate on a run"
        )
    return Scorer.model_validate(cascade.scorer)
