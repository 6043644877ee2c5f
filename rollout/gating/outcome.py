"""An aborted episode has no reward. Scoring it as 0 teaches the policy to evade the gate, and dropping it
biases the baseline. doomcut instead computes advantages whose mean, over the gate's random draws, is what it
would be without aborts.

A *flag* is the gate's verdict that an episode looks doomed, and an *audit* is a flagged episode that is
chosen at random to run on. The settings named here are [arguments of `Gate`](gate.md#settings), and keys
under `training.` in a config. The gradient is unbiased under all of them. [Concepts](../concepts.md) has a
worked example.

## The formula

Let v(t) be the gate's forecast of the reward before turn t, and s(t) the chance that the episode had of
reaching that turn. After the last turn, v is the reward R itself. Then:

```text
advantage(t) = sum over the turns u >= t that were run of (v(u + 1) - v(u)) / s(u)
```

Its mean is R - v(t) for any forecasts, and better forecasts lower its variance. The turn that went wrong
takes the blame, and the long tail of a lost episode adds almost no noise.

- With `baseline="turn"`, the first forecast comes from the task's earlier groups. The rewards of the group's
  other episodes then adjust every forecast, by less as the outcome becomes clear. Where the gate knows no
  more than the group does, the baseline is close to the group's mean.
- With `baseline="group"`, v is the mean of the group's other episodes up to the flag, and the gate's forecast
  at each later drop in s. A flagged episode enters that mean by its forecast, or by its corrected reward if a
  later scorer made the forecast.
- Until its first fit, a gate has no forecasts, and the advantages are those of RLOO.

## Keeping the gradient unbiased

**Sum the loss over tokens, and divide by a constant.** The bias returns if you scale by a standard deviation,
whiten, divide by the number of tokens or rows generated, clip the weights, or filter groups. Multiply any KL,
entropy or value term by 1 / s(t), which is `Outcome.turn_weights` or `Batch.token_weights`.

A trainer that takes one number for an episode can use [`Outcome.corrected_reward`](loops.md) instead. For
PPO, see [`gae`](training.md#gae).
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
    """How an episode ended, from `Session.finish`.

    Most loops read only `reward` or `corrected_reward`, and pass the outcome to
    [`advantages`](advantages.md). It can be pickled, or sent as JSON with `dataclasses.asdict` and rebuilt
    with `Outcome(**fields)`.
    """

    task: str
    """As given to `start`."""
    turns: int
    """How many were run."""
    reward: float | None
    """None after an abort or an error."""
    success: bool | None
    """Whether the reward reached `success_at`. None if there is no reward."""
    aborted: bool = False
    """Whether the gate stopped it."""
    flag_turn: int | None = None
    """The turn, from 1, after which it was flagged. 0 means before the first turn, and None means never."""
    audit_probability: float | None = None
    """If it was flagged, the chance that it had of running to its end, or past the turn where it was aborted.
    """
    predicted_reward: float | None = None
    """The gate's forecast of the reward at the flag."""
    tokens: int = 0
    """How many it generated."""
    counted: Counted = "tokens"
    """How those were counted, as in `Decision`."""
    rule: int = 0
    """The number of the gate's batch that scored it. Later batches may have learnt from it."""
    forecasts: Sequence[float] = ()
    """The forecast reward after 0, 1, 2, ... turns. With `baseline="group"`, only those from the flag on
    count."""
    variances: Sequence[float] = ()
    """The reward's forecast variance at the same points. Empty with `baseline="group"`."""
    chances: Sequence[float] = ()
    """The chance of going on at the same points. This and `forecasts` may be empty if it fell at most once.
    """
    skip_below: float = 0.0
    """The size of advantage under which the learner may skip its last turns."""
    skip_draw: float = 0.0
    """The random draw for that skip: those turns are skipped while under `skip_below * skip_draw` in size."""
    within_groups: float = 1.0
    """The share of the first forecast's error that differs between the episodes of a group."""

    def __post_init__(self) -> None:
        for name in ("forecasts", "variances", "chances"):  # JSON makes lists of them
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def audited(self) -> bool:
        """Whether it was flagged, and the random draw let it run on."""
        return not self.aborted and (self.audit_probability or 1) < 1

    @property
    def weight(self) -> float:
        """How many episodes its reward stands for: 1, more for an audit, and 0 if it has no reward."""
        return 0.0 if self.reward is None else 1 / (self.audit_probability or 1)

    @property
    def turn_weights(self) -> list[float]:
        """For each turn, 1 over its chance of being run. Multiply a KL, entropy or value term by it."""
        broken = self.reward is None and not self.aborted
        return [0.0] * self.turns if broken else self._course()[1][: self.turns]

    @property
    def corrected_reward(self) -> float | None:
        """For trainers that take one number: a reward whose mean is the true one's. None after an error."""
        if self.audit_probability == 0:
            raise ValueError(NO_AUDITS)
        if self.flag_turn is None or (self.reward is None and not self.aborted):
            return self.reward
        forecasts, weights = (each[self.flag_turn :] for each in self._course())
        return forecasts[0] + _credits(forecasts, weights, self.reward)[0]

    @property
    def steady_reward(self) -> float | None:
        """What it adds to the baselines of its group: after a flag, mostly the forecast."""
        # The more doubt was left at the flag, the more of the corrected reward is mixed in. That share
        # depends on no random draw and no budget, so the mean is the same whatever the others did.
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
    """For the outcomes of one group, return each episode's advantages: a number for each assistant turn.

    Give every token of a turn that turn's number, sum the loss over tokens, and divide by a constant. An
    episode that ended in an error gets zeros. An episode that is alone in its group, and has no forecast,
    gets the baseline 0. Raises `ValueError` if episodes were aborted with `audit_probability=0`.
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
