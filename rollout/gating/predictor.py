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
from ...calibration.priority import NO_TREND, TOKEN_CAP, Priority
from ...probes import Scorer
from ...probes.combined import LIMITS, Combined, Inputs
from ...probes.features import OWN_SIGNAL
from ...probes.history import History, Past
from ...probes.text import TextRows
from ..types import Terms
from .outcome import Outcome
from .transcript import ANY_LAYER, Checkpoint

JUDGE, SCORE = OWN_SIGNAL + "judge", OWN_SIGNAL + "score"
_NO_PAST = Past()


class Query(NamedTuple):
    """It carries a summary of the episode's earlier scores, so the gate needs no memory of episodes."""

    rule: int
    checkpoint: Checkpoint
    trend: Sequence[float] = NO_TREND
    coin: float | None = None
    """Until the first flag: the episode is audited if this is under the chance given."""
    task: str = ""
    before: int | None = None
    """The first group that the task's history must leave out."""


class Forecast(NamedTuple):
    score: float
    """The chance of failure."""
    reward: float
    remaining: float
    """Tokens still to come; NaN if the predictor has no model of them."""
    priority: float
    """What an abort would gain for what it risks."""
    trend: Sequence[float]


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

    def forecast(self, queries: Sequence[Query], past: Sequence[Past]) -> tuple[list[Forecast], Reading]:
        read = self.read([query.checkpoint for query in queries], np.arange(len(queries)), past)
        (scores, remaining, priorities, _), trends = read, np.array([query.trend for query in queries])
        if self.priority:
            turns, tokens = np.array([query.checkpoint[:2] for query in queries]).T
            priorities, remaining, trends = self.priority.step(scores, turns, tokens, trends)
        rewards = self.success_reward + scores.clip(0, 1) * (self.failure_reward - self.success_reward)
        columns = (each.tolist() for each in (scores, rewards, remaining, priorities, trends))
        return list(map(Forecast, *columns)), read

    def _activation(self, checkpoint: Checkpoint) -> Sequence[float] | np.ndarray:
        return checkpoint.activations.get(self.layer or ANY_LAYER, checkpoint.activations.get(ANY_LAYER, ()))


@dataclass
class Rule:
    """How one batch of episodes is judged. Its predictor and its thresholds never change."""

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
    history: History | None = None
    """An online gate's, which goes on growing. Without it, the scorer's own is read."""

    @property
    def number(self) -> int:
        return self.terms.rule

    @property
    def threshold(self) -> float:
        return self.thresholds[0]

    def past(self, task: str, before: int | None) -> Past:
        combined = self.predictor and self.predictor.combined
        if self.history:
            return self.history.of(task, before)
        return combined.history.of(task) if combined and combined.history else _NO_PAST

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
        verdicts = iter(self._verdicts(self.predictor, whole, payer) if whole else ())
        return [
            Verdict(None, problem=f"the gate needs {lack}") if lack else next(verdicts) for lack in lacking
        ]

    def _verdicts(self, predictor: Predictor, queries: list[Query], payer: "Rule | None") -> list[Verdict]:
        forecasts, read = predictor.forecast(queries, [self.past(each.task, each.before) for each in queries])
        verdicts = list(map(partial(self._verdict, payer), queries, forecasts))
        for row, (query, verdict) in enumerate(zip(queries, verdicts, strict=True)):
            if verdict.flagged and query.coin is not None and read.effects is not None:
                verdicts[row] = verdict._replace(cause=predictor.cause(read.effects[row]))
        return verdicts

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
