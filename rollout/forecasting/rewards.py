"""Draws the reward of a simulated episode, for logs whose rewards give partial credit.

The gradient's variance depends on how rewards differ within a group. An episode that brought along another
task's reward would add the differences between tasks to that. So a reward is its own task's level for its
outcome, plus a deviation that some logged episode had from its level. Rewards of 0 and 1 stay just so.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..gating.examples import Example


class RewardModel:
    def __init__(self, examples: Sequence[Example], rng: np.random.Generator) -> None:
        self._rng = rng
        rewards: dict[bool, dict[str, list[float]]] = {False: {}, True: {}}
        for example in examples:
            outcome = example.outcome
            rewards[bool(outcome.success)].setdefault(outcome.task, []).append(outcome.reward or 0.0)
        self._levels: dict[bool, dict[str, float]] = {False: {}, True: {}}
        self._deviations: dict[bool, list[float]] = {False: [], True: []}
        for success, by_task in rewards.items():
            for task, own in by_task.items():
                # Taken so, the mean of equal rewards is exactly that reward.
                level = own[0] + sum(reward - own[0] for reward in own) / len(own)
                self._levels[success][task] = level
                if len(own) > 1:
                    # A few rewards lie nearer to their own mean than to the true one.
                    widening = math.sqrt(len(own) / (len(own) - 1))
                    self._deviations[success] += [(reward - level) * widening for reward in own]
        self._mixed_tasks = [task for task in rewards[True] if task in rewards[False]]
        self._mixed_levels = {
            success: np.array([levels[task] for task in self._mixed_tasks])
            for success, levels in self._levels.items()
        }

    def draw(self, task: str, donor: Example) -> float:
        """Return a reward on this logged task, for an episode that ends as `donor` did."""
        success = bool(donor.outcome.success)
        deviations = self._deviations[success] or [0.0]
        return self._level(task, donor) + deviations[self._rng.integers(len(deviations))]

    def _level(self, task: str, donor: Example) -> float:
        success = bool(donor.outcome.success)
        levels = self._levels[success]
        if task in levels:
            return levels[task]
        if not self._mixed_tasks:
            return levels[donor.outcome.task]
        # The task never ended so. It goes by the task that did, and is most like it in the other outcome.
        gaps = np.abs(self._mixed_levels[not success] - self._levels[not success][task])
        return levels[self._mixed_tasks[gaps.argmin()]]
