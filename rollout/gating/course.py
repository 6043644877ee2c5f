"""What the gate has said of one episode, turn by turn: its forecasts, and its chance of going on."""

from typing import Any

from ..types import Terms
from .predictor import Verdict


class Course:
    def __init__(self, terms: Terms) -> None:
        self.terms, self.chance = terms, 1.0
        self.flag_turn: int | None = None
        self.predicted_reward: float | None = None
        self.peak: float | None = None
        self._points = [(*(terms.prior or (0.0, 0.0)), 1.0)]
        """After 0, 1, 2, ... turns: the forecast, its variance, and the chance."""

    @property
    def may_fall(self) -> bool:
        return self.terms.gradual or self.flag_turn is None

    def add(self, turn: int, verdict: Verdict) -> None:
        forecast = verdict.forecast
        assert forecast
        if turn < len(self._points) - 1:
            return  # the answer about a later turn has overtaken it
        self.peak = forecast.priority if self.peak is None else max(self.peak, forecast.priority)
        first = verdict.flagged and self.flag_turn is None
        falls = verdict.flagged and self.may_fall and verdict.audit_probability < self.chance
        if first:
            self.flag_turn, self.predicted_reward = turn, forecast.reward
        if falls:
            self.chance = verdict.audit_probability
        self._points += self._points[-1:] * (turn + 1 - len(self._points))
        if self.terms.prior or first or falls:
            self._points[turn] = forecast.reward, forecast.variance, self.chance

    def fields(self) -> dict[str, Any]:
        """Its part of an `Outcome`."""
        terms, flagged = self.terms, self.flag_turn is not None
        forecasts, variances, chances = zip(*self._points, strict=True)
        by_turn = terms.prior or (terms.gradual and flagged)
        return {
            "flag_turn": self.flag_turn,
            "audit_probability": self.chance if flagged else None,
            "predicted_reward": self.predicted_reward,
            "forecasts": forecasts if by_turn else (),
            "variances": variances if terms.prior else (),
            "within_groups": terms.within_groups,
            "chances": chances if by_turn else (),
        }
