"""## The chance of going on

With `stopping="gradual"`, an episode's chance of going on falls with the square root of its forecast chance
of success, and is lower where more tokens are still to come. It never rises, and never goes under
`audit_probability`. The episode is flagged when it first falls under 1. One random number serves all of an
episode's turns, so a retried check gives the same answer.

Each refit chooses where the fall begins, by minimising the gradient's variance times its cost on the latest
episodes. The gate flags later than that where [the recall guarantee](gate.md#the-online-guarantee) needs it.
As a result:

- The recall is often well above its target, since more aborts would cost more in variance than they save.
- Where failures differ much in reward, they still have something to teach, and few are aborted.

To save as many tokens as the recall allows, as in data collection, set `stopping="one_coin"`. The chance then
drops to the audit probability at the flag, and one random draw decides.

## Settled tasks

A task is *settled* if its history says that it nearly always fails, or, with `stop_successes`, nearly always
succeeds. The chance of going on can then fall before the first turn. It still stays at or above
`audit_probability`, so no task drops out of view. This pays where prompts are long or environments are slow
to start.

In your own loop, call `Session.check_start`. With the collector, set `training.skip_tasks=true`, which is off
by default. A skipped episode is recorded as `aborted`, with `flag_round` 0 and no tokens.
"""

# The chance that least raises the gradient's variance times its cost falls with the square root of what is
# still to learn over what is still to pay. A priority is the log of the inverse of that ratio, so the chance
# is exp((ramp - priority) / 2), where the *ramp* is the priority at which it starts to fall.

import math

import numpy as np

TOLERANCE = 1.05
"""Of the ramps that come so near to the best product, the one that saves most is taken."""


def chance_at(priorities: np.ndarray | float, ramp: np.ndarray | float, floor: float) -> np.ndarray:
    return np.maximum(floor, np.exp(np.clip(np.subtract(ramp, priorities), -100, 0) / 2))


def steered_ramp(peaks: np.ndarray, lost_share: float, floor: float, least: float) -> float:
    """The lowest ramp, from `least` up, that loses at most this share of `[successes, (peak, weight)]`."""
    values, weights = peaks.T
    allowed = lost_share * (weights.sum() + 1) - 1  # the 1 stands for the next success
    if allowed < 0 or not len(values):
        return math.inf
    if (1 - chance_at(values, least, floor)) @ weights <= allowed:
        return least
    ramps = np.linspace(max(least, values.max() - 16), values.max(), 64)
    return float(ramps[((1 - chance_at(values, ramps[:, None], floor)) @ weights <= allowed).argmax()])


def best_ramp(
    priorities: np.ndarray, variances: np.ndarray, tokens: np.ndarray, costs: np.ndarray, floor: float
) -> float:
    """The ramp with the least variance times cost, if each token adds equal noise to the gradient.

    All are `[episodes, turns]`, and 0 past an episode's end. `priorities` and the reward's `variances` are
    forecast before the turn, and a priority is NaN where there was no decision. `variances` and `costs` hold
    the episode's weight.
    """
    peaks = np.fmax.accumulate(priorities, axis=1)
    if not (known := peaks[(tokens > 0) & np.isfinite(peaks)]).size:
        return math.inf
    peaks, earlier = np.nan_to_num(peaks, nan=-1e300), tokens.cumsum(axis=1) - tokens
    ramps = np.linspace(np.quantile(known, 0.01), known.max(), 24)
    products = []
    for ramp in ramps:
        weights = 1 / (chances := chance_at(peaks, ramp, floor))
        # A drop in the chance also adds noise to every earlier turn, whose reward it hides.
        noise = tokens * weights + earlier * np.diff(weights, axis=1, prepend=1)
        products.append((noise * variances).sum() * (chances * costs).sum())
    return float(ramps[np.argmax(np.array(products) <= TOLERANCE * min(products))])
