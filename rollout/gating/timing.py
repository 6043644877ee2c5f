"""Works out from a trainer's own timings what the gate's decisions have saved by the clock.

Nobody sees how long the trainer would have taken on the same prompts without the gate. So a step's time is
split in two. Its *token share* grows with the tokens that are generated, and aborts save part of that. The
rest is paid once a step, and is saved only where groups are passed over, since fewer steps are then needed.
"""

from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from .accounts import Estimate, ratio

RECENT_STEPS = 256
"""The speed-up and the token share are measured over so many of the latest steps."""
FEWEST_STEPS = 5
"""With fewer, there is no interval."""
SHARES = np.linspace(0, 1, 51)
"""The candidates for the token share."""
SLOW_STEP = 3.0
"""A step that takes this many times the median was held up by something else, such as compiling."""
RESAMPLES = 400

STEPS_ON_TRIAL = 8
ABORTS_ON_TRIAL = 100
"""Aborts are judged only after this many of them, in so many steps."""


class Timing(NamedTuple):
    """What a trainer has measured of one step."""

    seconds: float
    """The whole step, with the gate's own time."""
    gate_seconds: float = 0.0
    devices: float = 1.0
    """The GPUs that the job holds, or on a CPU its workers."""
    token_seconds: float | None = None
    """The part of the step that grows with the generated tokens, where freed slots are refilled at once. A
    trainer that waits for whole batches cannot know it, and gives None."""
    plain_steps: float = 1.0
    """How many steps the trainer would take without the gate, on the groups that this step ran. It differs
    from 1 where the trainer drops groups of equal rewards."""


class Work(NamedTuple):
    """What the gate has counted of some episodes."""

    episodes: float = 0.0
    aborted: float = 0.0
    passed_over_groups: float = 0.0
    passed_over_episodes: float = 0.0
    tokens: float = 0.0
    aborted_tokens: float = 0.0
    passed_over_tokens: float = 0.0
    """These two are the tokens that were never generated."""
    variance: float = 0.0
    variance_without_aborts: float = 0.0
    variance_without_decisions: float = 0.0
    """The gradient's variance as it is, with no aborts, and with no groups passed over either."""

    def since(self, earlier: "Work") -> "Work":
        return Work(*np.subtract(self, earlier).tolist())


class Step(NamedTuple):
    timing: Timing
    work: Work
    longest: float
    """The tokens of its longest episode."""


class _Sums(NamedTuple):
    """Totals over steps. Each is a number, or an array with an entry for each resampling of the steps."""

    seconds: np.ndarray
    gate_seconds: np.ndarray
    plain_episodes: np.ndarray
    """The episodes that would fill as many steps as the trainer would take without the gate."""
    episodes: np.ndarray
    tokens: np.ndarray
    aborted_tokens: np.ndarray
    passed_over_tokens: np.ndarray
    variance: np.ndarray
    variance_without_aborts: np.ndarray
    variance_without_decisions: np.ndarray

    def plain_seconds(self, share: np.ndarray | float) -> np.ndarray:
        """Return the time that the same prompts would take without the gate."""
        plain_tokens = self.tokens + self.aborted_tokens + self.passed_over_tokens
        by_tokens = share * _ratio(plain_tokens, self.tokens)
        by_steps = (1 - share) * _ratio(self.plain_episodes, self.episodes)
        return (self.seconds - self.gate_seconds) * (by_tokens + by_steps)

    def speedup(self, share: np.ndarray | float) -> np.ndarray:
        faster = _ratio(self.plain_seconds(share), self.seconds)
        return faster * _ratio(self.variance_without_decisions, self.variance)

    def speedup_of_aborts(self, share: np.ndarray | float) -> np.ndarray:
        """The gate's own time is left out, since it would be spent without aborts too."""
        faster = 1 - share + share * _ratio(self.tokens + self.aborted_tokens, self.tokens)
        return faster * _ratio(self.variance_without_aborts, self.variance)


class StepLog(BaseModel):
    """Holds a run's latest steps, and its totals."""

    earlier_work: Work = Work()
    """What the gate had counted in earlier runs."""
    devices: float = 1.0
    steps: list[Step] = []
    totals: list[float] = [0.0] * len(_Sums._fields)
    steps_on_trial: int = 0
    """How many of the latest steps have come since a pause last ran its course."""
    token_seconds: float | None = None
    """The whole run's, if its trainer measures them."""

    def add(self, step: Step, *, decides: bool) -> None:
        """`decides` is false in shadow mode, whose steps say nothing of what decisions earn."""
        self.devices = step.timing.devices
        self.totals = (self.totals + _row(step)).tolist()
        if decides:
            self.steps = [*self.steps[1 - RECENT_STEPS :], step]
            self.steps_on_trial += 1
        if step.timing.token_seconds is not None:
            self.token_seconds = (self.token_seconds or 0) + step.timing.token_seconds

    def seconds_saved(self) -> float:
        totals = _Sums(*np.array(self.totals))
        if self.token_seconds is None:
            share = np.median(self._token_shares())
        else:
            share = ratio(self.token_seconds, float(totals.seconds)) or 0.0
        return float(totals.plain_seconds(share) - totals.seconds)

    def variance_added(self) -> float:
        recent = _summed(self.steps)
        return float(_ratio(recent.variance, recent.variance_without_decisions)) - 1

    def speedup(self) -> Estimate | None:
        """Estimate how much sooner the gate's decisions get a gradient of the same quality."""
        if len(self.steps) < FEWEST_STEPS:
            return None
        shares = self._token_shares()
        value = float(_summed(self.steps).speedup(np.median(shares)))
        low, high = np.quantile(_resampled(self.steps).speedup(shares), [0.025, 0.975]).tolist()
        return Estimate(value=value, low=min(low, value), high=max(high, value))

    def aborts_clearly_lose(self) -> bool:
        """Return whether the aborts on trial have added more variance than they saved time."""
        tried = [step for step in self.steps[-self.steps_on_trial :] if step.work.aborted]
        aborts = sum(step.work.aborted for step in tried)
        if not self.steps_on_trial or len(tried) < STEPS_ON_TRIAL or aborts < ABORTS_ON_TRIAL:
            return False
        # A trainer that no longer waits for rollouts may have its aborts to thank for that. Every trainer
        # waits in its first step, which therefore says nothing.
        without_aborts = [step for step in self.steps[1:] if not step.work.aborted]
        share_without_aborts = _measured_share(without_aborts[-STEPS_ON_TRIAL:]) or 0
        shares = np.maximum(self._token_shares(), share_without_aborts)
        speedups = _resampled(tried).speedup_of_aborts(shares)
        return bool(np.quantile(speedups, 0.95) < 1)

    def _token_shares(self) -> np.ndarray:
        """Return `[RESAMPLES]` values of the token share, each as often as the timings make it likely."""
        share = _measured_share(self.steps)
        return _regressed_shares(self.steps) if share is None else np.full(RESAMPLES, share)


def _measured_share(steps: list[Step]) -> float | None:
    """Return the token share of the steps whose trainer measured it, if there are any."""
    timed = [step.timing for step in steps if step.timing.token_seconds is not None]
    if not timed:
        return None
    token_seconds = sum(timing.token_seconds or 0 for timing in timed)
    seconds = sum(timing.seconds for timing in timed)
    return ratio(token_seconds, seconds) or 0.0


def _regressed_shares(steps: list[Step]) -> np.ndarray:
    """Regress the steps' seconds on their tokens, beside the longest episode, which aborts seldom shorten."""
    likelihoods = np.ones(len(SHARES))
    rows = [
        (each.timing.seconds - each.timing.gate_seconds, each.work.tokens, each.longest) for each in steps
    ]
    table = np.reshape(rows, (-1, 3))
    if len(table) >= FEWEST_STEPS and table.mean(axis=0).all():
        table = table[table[:, 0] <= SLOW_STEP * np.median(table[:, 0])]
        seconds, tokens, longest = (table / table.mean(axis=0).clip(1e-12)).T
        unexplained = seconds[:, None] - tokens[:, None] * SHARES
        others = np.column_stack([np.ones(len(table)), longest])
        unexplained -= others @ np.linalg.lstsq(others, unexplained, rcond=None)[0]
        errors = np.square(unexplained).sum(axis=0) + 1e-12
        # This is Student's t, as the size of the timings' noise is not known either.
        likelihoods = (errors / errors.min()) ** (1 - len(table) / 2)
    quantiles = (np.arange(RESAMPLES) + 0.5) / RESAMPLES
    return SHARES[np.searchsorted(likelihoods.cumsum() / likelihoods.sum(), quantiles)]


def _row(step: Step) -> np.ndarray:
    offered = step.work.episodes + step.work.passed_over_episodes
    values = step.work._asdict() | step.timing._asdict()
    values["plain_episodes"] = offered * step.timing.plain_steps
    return np.array([values[name] for name in _Sums._fields])


def _table(steps: list[Step]) -> np.ndarray:
    return np.reshape([_row(step) for step in steps], (-1, len(_Sums._fields)))


def _summed(steps: list[Step]) -> _Sums:
    return _Sums(*_table(steps).sum(axis=0))


def _resampled(steps: list[Step]) -> _Sums:
    """Return the totals of `RESAMPLES` runs, each made of steps that are drawn from these."""
    count = len(steps)
    copies = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), size=RESAMPLES)
    return _Sums(*(copies @ _table(steps)).T)


def _ratio(part: np.ndarray | float, whole: np.ndarray | float) -> np.ndarray:
    """Return 1 where there is nothing to compare."""
    known = np.greater(whole, 0) & np.not_equal(part, 0)
    return np.where(known, np.divide(part, np.where(known, whole, 1)), 1.0)
