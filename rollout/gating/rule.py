"""A rule turns a predictor's forecasts into verdicts, and books its coins to a batch's budget."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from ...calibration.methods.online import Grant
from ...probes.history import History, Past
from ..types import Terms
from .outcome import Outcome
from .predictor import Forecast, Predictor, Query, Verdict

_NO_PAST = Past()
_SETTLED = "its task nearly always ends the same way"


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
    ramp: float | None = None
    """With gradual stopping, in place of the thresholds: the priority at which the chance starts to fall."""
    baselines: bool = False
    skips_tasks: bool = False
    survivors: list[float] = field(default_factory=list)
    """The chance of each audit that has ended, and is not known to have failed."""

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

    def terms_for(self, task: str, visit: int | None) -> Terms:
        """With what the task's history says. `visit` numbers the episode's group, if that is known."""
        if not self.predictor or not (self.baselines or self.skips_tasks):
            return self.terms
        start = self.predictor.at_start(self.past(task, self.terms.period - 1 if visit is None else visit))
        prior = (start.reward, start.variance) if self.baselines else None
        return replace(self.terms, prior=prior, settled=self.skips_tasks and start.priority > self._limit(1))

    def share(self, index: int, parts: int, tasks: Iterable[str] | None = None) -> "Rule":
        """For `Gate.follow` in one of so many processes: its part of the aborts, and the `tasks`' history."""
        unlimited = self.aborts >= (self.grant.episodes if self.grant else math.inf)
        aborts = self.aborts if unlimited else len(range(index, int(self.aborts), parts))
        history = self.history if tasks is None else self.history and self.history.only(tasks)
        return replace(self, aborts=aborts, tally=Counter(), survivors=[], history=history)

    def count(self, outcome: Outcome) -> None:
        """Tally an episode that was judged elsewhere."""
        flags, aborts = int(outcome.flag_turn is not None), int(outcome.aborted)
        self.tally.update(episodes=1, flags=flags, aborts=aborts, audits=int(outcome.audited))
        if outcome.audited:
            self.end_audit(outcome)

    def end_audit(self, outcome: Outcome | None) -> None:
        """Without an outcome, the session was dropped."""
        self.tally["ended_audits"] += 1
        if outcome is None:
            self.survivors.append(self.audit_probability)
        elif outcome.audited and outcome.success is not False:
            self.survivors.append(1 / (outcome.weight or 1 / self.audit_probability))

    def decide(
        self, queries: Sequence[Query], payer: "Rule | Callable[[Query], Rule | None] | None"
    ) -> list[Verdict]:
        """Coins are tossed at no less than the chance of the `payer`, and only while that has aborts left."""
        predictor, verdicts = self.predictor, []
        assert predictor
        for query in queries:
            checkpoint, past, effects = query.checkpoint, self.past(query.task, query.before), None
            if not checkpoint.turn:
                forecast = predictor.at_start(past)
            elif lack := predictor.lacks(checkpoint):
                verdicts.append(Verdict(None, problem=f"the gate needs {lack}"))
                continue
            else:
                forecast, effects = predictor.forecast(query, past)
            verdict = self._verdict(payer(query) if callable(payer) else payer, query, forecast)
            fell = query.chance == 1 or verdict.audit_probability <= (query.coin or 0)
            if verdict.flagged and query.coin is not None and fell:
                cause = "" if effects is None else predictor.cause(effects)
                verdict = verdict._replace(cause=cause if checkpoint.turn else _SETTLED)
            verdicts.append(verdict)
        return verdicts

    def _limit(self, turn: int) -> float:
        by_turn = self.thresholds[min(max(turn, 1), len(self.thresholds)) - 1]
        return by_turn if self.ramp is None else self.ramp

    def _verdict(self, payer: "Rule | None", query: Query, forecast: Forecast) -> Verdict:
        if math.isnan(forecast.score):
            return Verdict(None, problem="the score is not a number")
        flagged = forecast.priority > self._limit(query.checkpoint.turn)
        # The chance is set before the coin is read, and flags ignore the budget. Unbiasedness needs both.
        if not flagged or query.coin is None or payer is None:
            return Verdict(forecast, flagged)
        chance, first = payer.audit_probability, query.chance == 1
        if self.ramp is not None:
            chance = max(chance, math.exp((self.ramp - forecast.priority) / 2))  # `chance_at`, for one
        payer.tally["flags"] += not query.flagged
        if not self.terms.aborts or payer.tally["aborts"] >= payer.aborts or chance >= query.chance:
            return Verdict(forecast, True)
        audited = query.coin < chance
        payer.tally["aborts"] += not audited
        payer.tally["audits"] += audited and first
        return Verdict(forecast, True, chance, audit=payer.number if audited else None)
