"""Many trainers take one number for an episode. For them, these wrappers turn the reward into the *corrected
reward*, whose mean is the true reward. An episode that [the gate](gate.md) aborts gets the gate's forecast,
and an *audit* (a doomed-looking episode that is chosen at random to run on) is weighted to stand for the
aborted ones. None of this loads torch or Ray.

The policy gradient stays unbiased if the trainer is on-policy, sums its loss over tokens and divides by a
constant, and does not scale, clip or filter the rewards. [Trainers](../trainers.md) says which ones do.

One number gives a noisier gradient than [an advantage for each turn](advantages.md). The `payoff/` metrics
assume the latter, so they do not apply here.
"""

from .episode import GatedEpisode
from .gym import GatedEnv

__all__ = ["GatedEnv", "GatedEpisode"]
