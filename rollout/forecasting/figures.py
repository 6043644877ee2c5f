"""Compares each rule's tally with plain RLOO's, and says how far the ratios could be off."""

from collections.abc import Sequence

import numpy as np

from ...calibration.training_forecast import Interval, RuleFigures, RunFigures, TrainingRule
from .rules import Tally, tally_dynamic_sampling, tally_limit, tally_plain
from .steps import Step, episodes_in, groups_in

RESAMPLES = 400


def run_figures(
    steps: Sequence[Step], *, gate: Tally, baseline_only: Tally, recall: float, simulated: int = 0
) -> RunFigures:
    """Return the figures of a run, given the tallies of a gate that aborts and of one that does not."""
    plain = tally_plain(steps)
    comparison = _Comparison(steps, plain)
    rows = [
        comparison.row("gate", gate, biased=False),
        comparison.row("baseline_only", baseline_only, biased=False),
    ]
    for kind in ("token_cap", "error_count"):
        limit, tally = tally_limit(steps, kind, recall)
        if tally.stopped.any():
            rows.append(comparison.row(kind, tally, biased=True, limit=limit))
    groups = [group for group in groups_in(steps) if len(group) > 1]
    equal_groups = None
    if groups:
        equal_groups = float(np.mean([len({each.outcome.reward for each in group}) == 1 for group in groups]))
        rows.append(comparison.row("dynamic_sampling", tally_dynamic_sampling(steps, plain), biased=True))
    abort_gain, abort_gain_interval = comparison.gain(gate, over=baseline_only)
    return RunFigures(
        episodes=len(plain.tokens),
        simulated=simulated,
        steps=len(steps),
        success_rate=float(plain.success.mean()),
        equal_groups=equal_groups,
        first_abort=int(gate.stopped.argmax()) + 1 if gate.stopped.any() else None,
        rows=rows,
        baseline_gain=rows[1].gain,
        abort_gain=abort_gain,
        abort_gain_interval=abort_gain_interval,
    )


class _Comparison:
    """Resamples whole units. A simulated episode goes with the unit that it imitates, so that simulating
    more does not make the logs look larger than they are.
    """

    def __init__(self, steps: Sequence[Step], plain: Tally) -> None:
        self._plain = plain
        sizes = [sum(map(len, step)) for step in steps]
        self._step_starts = np.cumsum([0, *sizes[:-1]], dtype=int)
        numbers: dict[str, int] = {}
        self._unit = np.array([numbers.setdefault(each.unit, len(numbers)) for each in episodes_in(steps)])
        # Weights that are never 0 (the Bayesian bootstrap) keep every resampled ratio defined.
        self._weights = np.random.default_rng(0).exponential(size=(RESAMPLES, len(numbers)))

    def row(self, rule: TrainingRule, tally: Tally, *, biased: bool, limit: int | None = None) -> RuleFigures:
        plain = self._plain
        has_tokens = plain.tokens.any()
        tokens_interval = (1.0, 1.0)
        if has_tokens:
            tokens_interval = _interval(self._resampled(tally.tokens) / self._resampled(plain.tokens))
        gain, gain_interval = self.gain(tally, over=plain)
        return RuleFigures(
            rule=rule,
            biased=biased,
            limit=limit,
            tokens=_share(tally.tokens, plain.tokens),
            tokens_interval=tokens_interval,
            longest=_share(self._longest(tally), self._longest(plain)),
            learner_tokens=_share(tally.learner_tokens, plain.tokens),
            recall=_share(tally.success, plain.success) if plain.success.any() else None,
            variance=_share(tally.variance, plain.variance) if plain.variance.any() else None,
            gain=gain,
            gain_interval=gain_interval,
        )

    def gain(self, tally: Tally, *, over: Tally) -> tuple[float | None, Interval | None]:
        """Return by what factor a tally's variance times tokens is below another's, and its interval."""
        if not (tally.variance.any() and over.variance.any()):
            return None, None
        gain = _share(over.variance, tally.variance) * _share(over.tokens, tally.tokens)
        variances = self._resampled(over.variance) / self._resampled(tally.variance)
        tokens = self._resampled(over.tokens) / self._resampled(tally.tokens)
        return gain, _interval(variances * tokens)

    def _resampled(self, values: np.ndarray) -> np.ndarray:
        """Return the `[RESAMPLES]` totals of an `[episodes]` array."""
        return self._weights @ np.bincount(self._unit, values)

    def _longest(self, tally: Tally) -> np.ndarray:
        return np.maximum.reduceat(tally.tokens, self._step_starts)


def _share(part: np.ndarray, whole: np.ndarray) -> float:
    return float(part.sum() / whole.sum()) if whole.any() else 1.0


def _interval(resampled: np.ndarray) -> Interval:
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)
