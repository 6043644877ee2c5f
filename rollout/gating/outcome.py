"""How an episode ended, and advantages whose mean over the audit coins is what it would be with no aborts.

At its flag, an episode has a predicted reward v and a weight w, whose mean over the coin is 1. The turns up
to the flag are credited with v + w (R - v), and those after it with w (R - v). That is unbiased for any v,
and the better v is, the smaller the variance.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Counted = Literal["tokens", "usage", "characters"]
"""Where counts of tokens came from: the caller, each reply's `usage`, or the length of its text."""

NO_AUDITS = (
    "episodes were aborted with audit_probability=0, so nothing can correct for them and the gradient would "
    "be biased; training needs audit_probability above 0"
)


@dataclass(frozen=True)
class Outcome:
    """It holds plain values alone, so `Outcome(**dataclasses.asdict(outcome))` survives a trip as JSON."""

    task: str
    turns: int
    reward: float | None
    """None after an abort or an error, as is `success`."""
    success: bool | None
    aborted: bool = False
    flag_turn: int | None = None
    """The turn, from 1, after which the gate flagged the episode."""
    audit_probability: float | None = None
    """The chance that it then had of running on."""
    predicted_reward: float | None = None
    tokens: int = 0
    counted: Counted = "tokens"
    rule: int = 0
    """The number of the rule that judged it. A later rule may have learnt from it."""

    @property
    def audited(self) -> bool:
        """Whether it was flagged, and a coin let it run on."""
        return not self.aborted and (self.audit_probability or 1) < 1

    @property
    def weight(self) -> float:
        """How many episodes its reward stands for: 1, more for an audit, and 0 if it has none."""
        return 0.0 if self.reward is None else 1 / (self.audit_probability or 1)

    @property
    def corrected_reward(self) -> float | None:
        """For trainers that take one number. Its mean is that of the true reward. None after an error."""
        if self.audit_probability == 0:
            raise ValueError(NO_AUDITS)
        if self.reward is None and not self.aborted:
            return None
        predicted = self.predicted_reward or 0.0
        return predicted + self.weight * ((self.reward or 0.0) - predicted)


def advantages(outcomes: Iterable[Outcome]) -> list[list[float]]:
    """For each episode of one group, a number for each assistant turn, against the mean of the others.

    Sum the loss over tokens and divide by a constant. To scale by the group's spread, or by the tokens that
    were generated, brings the bias back. An episode that ended in an error gets zeros.
    """
    group = [(outcome, outcome.corrected_reward) for outcome in outcomes]
    rows = []
    for index, (own, corrected) in enumerate(group):
        # A prediction is the steadier baseline, but one from a later rule may depend on this very episode.
        others = [
            value if other.predicted_reward is None or other.rule > own.rule else other.predicted_reward
            for place, (other, value) in enumerate(group)
            if place != index and value is not None
        ]
        before = 0.0 if corrected is None else corrected - sum(others) / max(1, len(others))
        after = 0.0 if corrected is None else corrected - (own.predicted_reward or 0.0)
        rows.append([before if turn < (own.flag_turn or own.turns) else after for turn in range(own.turns)])
    return rows
