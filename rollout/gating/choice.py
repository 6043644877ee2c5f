"""Sets the chance that a group runs at all, from how much its task's rewards have varied.

A group whose rewards are all equal costs as much as any other, and teaches nothing. The gradient's variance
times its cost is least if each group runs with a chance in proportion to the standard deviation of its task's
reward. A group that does run is weighted by 1 over that chance, so a poor forecast adds noise but no bias.

A task's history is short, so it is mixed with a *prior*: some imagined episodes from the whole pool. For
rewards of 0 and 1, that is the usual beta prior. Its size is the one that has forecast best so far. It
grows by itself where tasks differ little, or where the policy changes so fast that history misleads.

Strictly, what counts is the noise for each token, and not the reward's variance. The two differ where
failures are longer than successes: an easy task is then cheap, and its rare failure is long and noisy. So the
variance is corrected by what has been measured on tasks with about the same rate of success.
"""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from ...probes.history import Past
from .outcome import Outcome

PRIOR_SIZES = np.geomspace(1 / 16, 64, 11)
"""The candidates for the prior's size, in episodes. Stored sums are in this order."""
PULL_TO_ONE = 1.0
"""How strongly a prior of one episode is preferred, until the losses show another to be better."""
SUCCESS_RATES = np.linspace(0, 1, 5)
"""The rates of success at which the noise of a token is measured. Stored sums are in this order."""
PULL_TO_USUAL = 0.03
"""Each of those is mixed with this share of all the evidence, so that one odd episode cannot decide it."""
HALF_LIFE = 1024
"""An episode's weight in all the sums halves with every so many later episodes."""
FARTHEST_REWARD = 10
"""A reward counts as at most so many of the pool's standard deviations from its mean. Otherwise one task with
a huge penalty would seem to be the only one that teaches, for thousands of episodes."""
ALWAYS_FROM = 0.7
"""A task always runs if its deviation is at least this share of that of the tasks that teach."""


class TaskChoice(BaseModel):
    """Holds fading sums over the episodes that ran. Each counts for all the episodes that it stands for."""

    episodes: float = 0.0
    reward: float = 0.0
    squared_reward: float = 0.0
    losses: list[float] = [0.0] * len(PRIOR_SIZES)
    """For each size of the prior, how badly it has forecast the rewards of tasks that have a history."""
    noise: list[float] = [0.0] * len(SUCCESS_RATES)
    modelled_noise: list[float] = [0.0] * len(SUCCESS_RATES)
    """Near each rate of success: the noise that episodes had, and their tokens times the task's variance."""
    forecast_noise: float = 0.0
    squared_forecast_noise: float = 0.0
    """These two sum the forecast noise of each token, and its square."""

    def chance(self, past: Past, floor: float) -> float:
        """Return the chance with which to run a group of a task that has this history."""
        if not (past.rewarded and self._pool_variance and self.squared_forecast_noise):
            return 1.0
        _, _, within_task = self._forecasts(past)
        noise = within_task[self._best_size()] * self._correction(past)
        # Weighted by itself, the mean noise is that of the tasks from which the gradient really comes.
        teaching = self.squared_forecast_noise / self.forecast_noise
        return min(1.0, max(floor, math.sqrt(noise / teaching) / ALWAYS_FROM))

    def clipped(self, reward: float) -> float:
        """Return what a reward counts as, here and in its task's history."""
        if not self._pool_variance:
            return reward
        mean = self.reward / self.episodes
        farthest = FARTHEST_REWARD * math.sqrt(self._pool_variance)
        return min(mean + farthest, max(mean - farthest, reward))

    def add(self, outcome: Outcome, tokens: Sequence[int], past: Past) -> None:
        """Learn from an episode, given each turn's tokens, and its task's history from before its group."""
        if outcome.reward is None:
            return
        reward = self.clipped(outcome.reward)
        if not sum(tokens):  # the caller gave nothing but the reward
            tokens = [1]
        weight = outcome.weight * outcome.group_weight
        fade = 0.5 ** (outcome.weight / HALF_LIFE)
        if self._pool_variance:
            means, variances, within_task = self._forecasts(past)
            best = self._best_size()
            forecast = float(within_task[best] * self._correction(past))
            self.forecast_noise = fade * self.forecast_noise + weight * sum(tokens) * forecast
            self.squared_forecast_noise = (
                fade * self.squared_forecast_noise + weight * sum(tokens) * forecast**2
            )
            if past.rewarded:
                # With a chance in proportion to the deviation, these are the noise and the cost of a group.
                deviations = np.sqrt(variances)
                losses = (reward - means) ** 2 / deviations + deviations
                self.losses = _added(self.losses, weight * losses, fade)
                shares = weight * _nearness(past)
                noise = _noise_of(outcome, tokens, reward=reward, task_mean=means[best])
                self.noise = _added(self.noise, shares * noise, fade)
                self.modelled_noise = _added(
                    self.modelled_noise, shares * sum(tokens) * variances[best], fade
                )
        self.episodes = fade * self.episodes + weight
        self.reward = fade * self.reward + weight * reward
        self.squared_reward = fade * self.squared_reward + weight * reward**2

    def _correction(self, past: Past) -> float:
        """Return how much noisier than usual a token is, for its variance, on tasks about as easy as this."""
        if not (sum(self.noise) and sum(self.modelled_noise)):
            return 1.0
        noise = np.array(self.noise) / sum(self.noise)
        modelled = np.array(self.modelled_noise) / sum(self.modelled_noise)
        return float(_nearness(past) @ ((noise + PULL_TO_USUAL) / (modelled + PULL_TO_USUAL)))

    @property
    def _pool_variance(self) -> float:
        """The variance of all rewards. It is 0 where no more than rounding tells them apart."""
        if not self.episodes:
            return 0.0
        mean_square = self.squared_reward / self.episodes
        variance = mean_square - (self.reward / self.episodes) ** 2
        return variance if variance > 1e-10 * mean_square else 0.0

    def _best_size(self) -> int:
        penalties = PULL_TO_ONE * math.sqrt(self._pool_variance) * np.log(PRIOR_SIZES) ** 2
        return int(np.argmin(self.losses + penalties))

    def _forecasts(self, past: Past) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean and the variance of a task's next reward, and its expected variance within a group.

        Each is `[PRIOR_SIZES]`. The last leaves out the doubt about the task's mean, which a group shares.
        """
        pool_mean = self.reward / self.episodes
        own_mean = past.reward / past.rewarded if past.rewarded else pool_mean
        own_variance = max(0.0, past.squared_reward / past.rewarded - own_mean**2) if past.rewarded else 0.0
        counts = past.rewarded + PRIOR_SIZES
        pool_share = PRIOR_SIZES / counts
        own_share = 1 - pool_share
        means = own_share * own_mean + pool_share * pool_mean
        between = own_share * pool_share * (own_mean - pool_mean) ** 2
        variances = own_share * own_variance + pool_share * self._pool_variance + between
        return means, variances, variances * counts / (counts + 1)


def _nearness(past: Past) -> np.ndarray:
    """Share a task out between the two `SUCCESS_RATES` that its own lies between."""
    rate = (past.successes + 0.5) / (past.episodes + 1)
    return np.maximum(0, 1 - np.abs(rate - SUCCESS_RATES) / SUCCESS_RATES[1])


def _noise_of(outcome: Outcome, tokens: Sequence[int], *, reward: float, task_mean: float) -> float:
    """Return the sum, over a finished episode's tokens, of the squared advantage without any weight."""
    forecasts = outcome.forecasts if outcome.variances else [task_mean]
    baselines = np.take(forecasts, np.arange(len(tokens)), mode="clip")  # the last serves all later turns
    return float(np.dot(tokens, (reward - baselines) ** 2))


def _added(totals: list[float], values: np.ndarray, fade: float) -> list[float]:
    return (fade * np.array(totals) + values).tolist()
