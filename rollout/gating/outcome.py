"""How an episode ended, and advantages whose mean over the audit coins is what it would be with no aborts.

Before turn t, the gate has forecast the reward as v_t, and the episode has had the chance s_t of getting so
far. After the last turn comes the reward itself. Turn t is credited with the sum, over the turns u >= t that
were run, of (v_(u+1) - v_u) / s_u. Its mean over the coin is R - v_t for any forecasts, and the better they
are, the smaller the variance. One coin at a flag is the case of a single drop in s.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, Self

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
    """The turn, from 1, after which the gate flagged the episode; 0 if that was before the first."""
    audit_probability: float | None = None
    """The chance that it had of running on: to its end, or past the turn where it was aborted."""
    predicted_reward: float | None = None
    """At the flag."""
    tokens: int = 0
    counted: Counted = "tokens"
    rule: int = 0
    """The number of the rule that judged it. A later rule may have learnt from it."""
    forecasts: Sequence[float] = ()
    """Of the reward, after 0, 1, 2, ... turns. With the baseline `group`, they count from the flag on."""
    variances: Sequence[float] = ()
    """Of the reward, as forecast with each of those. Empty with the baseline `group`."""
    chances: Sequence[float] = ()
    """Of going on after 0, 1, 2, ... turns. These and `forecasts` are empty where the flag says it all."""
    skip_below: float = 0.0
    skip_draw: float = 0.0
    """The last turns get no advantage while all of theirs are under `skip_below * skip_draw` in size."""
    within_groups: float = 1.0
    """The share of the first forecast's error that differs between the episodes of a group."""

    def __post_init__(self) -> None:
        for name in ("forecasts", "variances", "chances"):  # JSON makes lists of them
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def audited(self) -> bool:
        """Whether it was flagged, and a coin let it run on."""
        return not self.aborted and (self.audit_probability or 1) < 1

    @property
    def weight(self) -> float:
        """How many episodes its reward stands for: 1, more for an audit, and 0 if it has none."""
        return 0.0 if self.reward is None else 1 / (self.audit_probability or 1)

    @property
    def turn_weights(self) -> list[float]:
        """For each turn, 1 over its chance of being run. Multiply a KL, entropy or value term by it."""
        broken = self.reward is None and not self.aborted
        return [0.0] * self.turns if broken else self._course()[1][: self.turns]

    @property
    def corrected_reward(self) -> float | None:
        """For trainers that take one number. Its mean is that of the true reward. None after an error."""
        if self.audit_probability == 0:
            raise ValueError(NO_AUDITS)
        if self.flag_turn is None or (self.reward is None and not self.aborted):
            return self.reward
        forecasts, weights = (each[self.flag_turn :] for each in self._course())
        return forecasts[0] + _credits(forecasts, weights, self.reward)[0]

    @property
    def steady_reward(self) -> float | None:
        """What it puts into the others' baselines: if it was flagged, mostly the prediction.

        The more doubt was left at the flag, the more of the corrected reward is mixed in. That share depends
        on no coin and no budget, so the mean is the same whatever the others did.
        """
        corrected, predicted = self.corrected_reward, self.predicted_reward
        if corrected is None or predicted is None:
            return corrected
        return predicted + (self._doubt(self.flag_turn or 0) if self.variances else 0) * (
            corrected - predicted
        )

    def credits(self, others: float, count: int) -> list[float]:
        """Each turn's advantage, before any skip. `others` is the mean reward of `count` of its group."""
        if self.reward is None and not self.aborted:
            return [0.0] * self.turns
        forecasts, weights = self._course()
        if self.variances:
            forecasts = self._corrected(forecasts, others, count) if count else forecasts
        else:
            unflagged = len(forecasts) if self.flag_turn is None else self.flag_turn
            forecasts[:unflagged] = [others] * unflagged
        return _credits(forecasts, weights, self.reward)[: self.turns]

    def skips(self, sizes: Sequence[float]) -> list[float]:
        """From the sizes of its turns' advantages: 0 where the learner skips, or else 1 over its chance.

        A learner saves only on an episode's tail, so a turn is kept whenever a later one is.
        """
        if not self.skip_below:
            return [1.0] * len(sizes)
        largest = reversed(list(accumulate(map(abs, reversed(sizes)), max)))
        chances = (min(1, size / self.skip_below) for size in largest)
        return [1 / chance if self.skip_draw < chance else 0.0 for chance in chances]

    def unaborted(self) -> Self:
        """A finished episode as it would be in shadow mode."""
        return replace(
            self, audit_probability=self.audit_probability and 1.0, chances=[1.0] * len(self.chances)
        )

    def _corrected(self, forecasts: list[float], others: float, count: int) -> list[float]:
        """What the group knows of the task, and the forecasts do not, matters less as the doubt shrinks.

        Where the episodes of a group nearly always end alike, their mean also takes each forecast's place.
        """
        within, corrected = self.within_groups, []
        shift = (others - forecasts[0]) * count * (1 - within) / (count * (1 - within) + within)
        for turn, forecast in enumerate(forecasts):
            forecast += shift * (doubt := self._doubt(turn))
            pull = max(0.0, 1 - within * (1 + 1 / count) / doubt) if doubt else 0.0
            corrected.append(forecast + pull * (others - forecast))
        return corrected

    def _doubt(self, turn: int) -> float:
        """The share of the reward's variance that is left after so many turns."""
        first, left = self.variances[0], self.variances[min(turn, len(self.variances) - 1)]
        return 1.0 if left >= first else left / first

    def _course(self) -> tuple[list[float], list[float]]:
        """Forecasts and weights after 0, 1, 2, ... turns. The last of each holds up to the reward."""
        if self.audit_probability == 0:
            raise ValueError(NO_AUDITS)
        chances = self.chances or [*[1.0] * (self.flag_turn or 0), self.audit_probability or 1]
        forecasts = list(self.forecasts or [self.predicted_reward or 0.0] * len(chances))
        weights = [1 / chance for chance in chances[:-1]] + [self.weight]
        more = self.turns - len(weights)
        return forecasts + forecasts[-1:] * more, weights + weights[-1:] * more


def advantages(outcomes: Iterable[Outcome]) -> list[list[float]]:
    """For each episode of one group, a number for each assistant turn.

    Sum the loss over tokens and divide by a constant. To scale by the group's spread, or by the tokens that
    were generated, brings the bias back. A learner saves time by leaving out the zeros that end a row. An
    episode that ended in an error gets zeros alone.
    """
    group = list(outcomes)
    return [skipped(outcome, row) for outcome, row in zip(group, group_credits(group), strict=True)]


def group_credits(group: Sequence[Outcome]) -> list[list[float]]:
    """The advantages before the learner's skips."""
    values, rows = [(each.rule, each.corrected_reward, each.steady_reward) for each in group], []
    for index, own in enumerate(group):
        # A prediction from a later rule may depend on this very episode.
        others = [
            corrected if rule > own.rule else steady
            for place, (rule, corrected, steady) in enumerate(values)
            if place != index and corrected is not None and steady is not None
        ]
        rows.append(own.credits(sum(others) / max(1, len(others)), len(others)))
    return rows


def skipped(outcome: Outcome, credits: Sequence[float]) -> list[float]:
    return [credit * factor for credit, factor in zip(credits, outcome.skips(credits), strict=True)]


def _credits(forecasts: Sequence[float], weights: Sequence[float], reward: float | None) -> list[float]:
    later = [*forecasts[1:], reward or 0.0]
    steps = [weight * (new - old) for old, new, weight in zip(forecasts, later, weights, strict=True)]
    return list(accumulate(reversed(steps)))[::-1]
