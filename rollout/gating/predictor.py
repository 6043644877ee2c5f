"""A predictor forecasts an episode's reward and remaining cost. A rule turns forecasts into verdicts."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from ...calibration import Cascade
from ...calibration.methods.expected import ThresholdRule
from ...calibration.methods.online import Grant
from ...calibration.priority import NO_TREND, Priority
from ...probes import Scorer
from ...probes.features import OWN_SIGNAL
from ..types import Terms
from .outcome import Outcome
from .transcript import ANY_LAYER, Checkpoint

JUDGE, SCORE = OWN_SIGNAL + "judge", OWN_SIGNAL + "score"


class Query(NamedTuple):
    """It carries a summary of the episode's earlier scores, so the gate needs no memory of episodes."""

    rule: int
    checkpoint: Checkpoint
    trend: Sequence[float] = NO_TREND
    coin: float | None = None
    """Until the first flag: the episode is audited if this is under the chance given."""


class Forecast(NamedTuple):
    score: float
    """The chance of failure."""
    reward: float
    remaining: float
    """Tokens still to come; NaN if the predictor has no model of them."""
    priority: float
    """What an abort would gain for what it risks."""
    trend: Sequence[float]


class Verdict(NamedTuple):
    forecast: Forecast | None
    flagged: bool = False
    audit_probability: float = 1.0
    problem: str = ""
    """Why there is no forecast."""
    audit: int | None = None
    """If the coin chose an audit: the batch that it is booked to."""


class Predictor(BaseModel, frozen=True):
    scorer: Scorer | None
    """Without one, the caller brings the signal `score`."""
    priority: Priority | None
    """Without one, the score itself is the priority."""
    failure_reward: float = 0.0
    success_reward: float = 1.0
    """The mean rewards, which turn a score into a predicted reward."""
    characters: bool = False
    """Whether it was fitted on counts of characters, for want of tokens."""
    plain: bool = False
    """Whether it was fitted on plain text, for want of messages."""

    @classmethod
    def of(cls, cascade: Cascade) -> Self:
        failure, success = cascade.rewards or (0.0, cascade.conditions.get("env.success_reward", 1.0))
        return cls(
            scorer=scorer_of(cascade) if cascade.scorer else None,
            priority=cascade.rule.priority if isinstance(cascade.rule, ThresholdRule) else None,
            failure_reward=failure,
            success_reward=success,
            characters=cascade.conditions.get("tokens") == "characters",
        )

    @property
    def layer(self) -> int | None:
        return self.scorer.layer if self.scorer else None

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
        if checkpoint.characters != self.characters and (self.priority or "reply_tokens" in self.signals):
            return "replies without counts of tokens" if self.characters else "tokens="
        if checkpoint.plain != self.plain and self.scorer and "errors" in self.signals:
            return "plain text, as it was fitted on" if self.plain else "messages, as it was fitted on"
        return None

    def scores(self, checkpoints: Sequence[Checkpoint]) -> np.ndarray:
        """`[checkpoints]`, of which none may lack anything."""
        columns = np.array([[each.signals[name] for name in self.signals] for each in checkpoints])
        if not self.scorer or not checkpoints:
            return columns.ravel()
        probed = columns[:, -1:] if self.layer is None else np.array(list(map(self._activation, checkpoints)))
        return self.scorer.score(np.array([each.turn for each in checkpoints]), columns, probed, self.signals)

    def forecast(self, queries: Sequence[Query]) -> list[Forecast]:
        scores = priorities = self.scores([query.checkpoint for query in queries])
        remaining, trends = np.full(len(scores), np.nan), np.array([query.trend for query in queries])
        if self.priority:
            turns, tokens = np.array([query.checkpoint[:2] for query in queries]).T
            priorities, remaining, trends = self.priority.step(scores, turns, tokens, trends)
        rewards = self.success_reward + scores.clip(0, 1) * (self.failure_reward - self.success_reward)
        return list(
            map(Forecast, *(each.tolist() for each in (scores, rewards, remaining, priorities, trends)))
        )

    def _activation(self, checkpoint: Checkpoint) -> Sequence[float] | np.ndarray:
        return checkpoint.activations.get(self.layer or ANY_LAYER, checkpoint.activations.get(ANY_LAYER, ()))


@dataclass
class Rule:
    """How one batch of episodes is judged. Only its `tally` ever changes."""

    terms: Terms
    predictor: Predictor | None
    thresholds: tuple[float, ...]
    """On the priority after turns 1, 2, ...; the last serves every later turn too."""
    audit_probability: float
    aborts: float
    """The most that it may make. After that, every flagged episode runs on."""
    grant: Grant | None = None
    """Its part of an online gate's budget."""
    tally: Counter[str] = field(default_factory=Counter)

    @property
    def number(self) -> int:
        return self.terms.rule

    @property
    def threshold(self) -> float:
        return self.thresholds[0]

    def count(self, outcome: Outcome) -> None:
        """Tally an episode that was judged elsewhere."""
        audits, flags = int(outcome.audited), int(outcome.flag_turn is not None)
        failed = audits * (outcome.success is False)
        self.tally.update(
            episodes=1, flags=flags, aborts=int(outcome.aborted), audits=audits, failed_audits=failed
        )

    def decide(self, queries: Sequence[Query], payer: "Rule | None") -> list[Verdict]:
        """Coins are tossed at the chance of the `payer`, and only while that has aborts left."""
        assert self.predictor
        lacking = [self.predictor.lacks(query.checkpoint) for query in queries]
        whole = [query for query, lack in zip(queries, lacking, strict=True) if not lack]
        verdicts = map(partial(self._verdict, payer), whole, self.predictor.forecast(whole) if whole else ())
        return [
            Verdict(None, problem=f"the gate needs {lack}") if lack else next(verdicts) for lack in lacking
        ]

    def _verdict(self, payer: "Rule | None", query: Query, forecast: Forecast) -> Verdict:
        if math.isnan(forecast.score):
            return Verdict(None, problem="the score is not a number")
        flagged = forecast.priority > self.thresholds[min(query.checkpoint.turn, len(self.thresholds)) - 1]
        # The chance is set before the coin is read, and flags ignore the budget. Unbiasedness needs both.
        if not flagged or query.coin is None or payer is None:
            return Verdict(forecast, flagged)
        payer.tally["flags"] += 1
        if not self.terms.aborts or payer.tally["aborts"] >= payer.aborts:
            return Verdict(forecast, True)
        audited = query.coin < payer.audit_probability
        payer.tally["audits" if audited else "aborts"] += 1
        return Verdict(forecast, True, payer.audit_probability, audit=payer.number if audited else None)


def scorer_of(cascade: Cascade) -> Scorer:
    if cascade.scorer is None:
        raise ValueError(
            "this cascade came from a score table, so it has no probes; calibrate on a run folder"
        )
    return Scorer.model_validate(cascade.scorer)
