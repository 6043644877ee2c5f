"""What a training run's aborts have saved and cost, where the chance of an audit varies from flag to flag."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from ..config import Config
from ..metrics.meter import Meter, Metrics
from ..metrics.tax import ratio
from ..types import Episode, StopReason

_NEED_ONE_CHANCE = ("saved/", "recall/", "audits/", "slots/", "tax/reliability")
"""The meter's estimates take every flagged episode to have had the same chance of an audit."""


class Accounts(BaseModel):
    episodes: int = 0
    generated: int = 0
    saved: float = 0.0
    saved_variance: float = 0.0
    gpu_seconds: float = 0.0
    observer_gpu_seconds: float = 0.0

    def add(self, config: Config, episodes: Sequence[Episode], seconds: float, devices: float) -> Metrics:
        """The figures of this batch, and under `total/` those of the run so far."""
        meter = Meter(config, devices)
        meter.seconds = seconds
        for episode in episodes:
            meter.add(episode)
            if episode.audited:
                spared, weight = (
                    sum(t.tokens for t in episode.steps[episode.flag_round :]),
                    episode.audit_weight,
                )
                self.saved += (weight - 1) * spared
                self.saved_variance += (weight - 1) * weight * spared**2
        step = {key: value for key, value in meter.snapshot().items() if not key.startswith(_NEED_ONE_CHANCE)}
        self.episodes += len(episodes)
        self.generated += sum(episode.generated_tokens for episode in episodes)
        self.gpu_seconds += seconds * devices
        self.observer_gpu_seconds += step["observer/gpu_seconds"] or 0
        return step | _outcomes(episodes) | self._totals(config)

    def _totals(self, config: Config) -> Metrics:
        margin, price = 1.96 * math.sqrt(self.saved_variance), config.price
        per_token = max(0, self.gpu_seconds - self.observer_gpu_seconds) / max(1, self.generated)
        gpu_seconds = self.saved * per_token - self.observer_gpu_seconds
        money = None if price.million_tokens is None else self.saved * price.million_tokens / 1e6
        if price.gpu_hour is not None:
            money = gpu_seconds * price.gpu_hour / 3600
        return {
            "total/episodes": self.episodes,
            "total/tokens_generated": self.generated,
            "total/saved_tokens_estimated": self.saved,
            "total/saved_tokens_estimated_low": max(0, self.saved - margin),
            "total/saved_tokens_estimated_high": self.saved + margin,
            "total/saved_fraction_estimated": ratio(self.saved, self.saved + self.generated),
            "total/saved_gpu_seconds_estimated": gpu_seconds,
            "total/saved_money_estimated": money,
        }


def _outcomes(episodes: Sequence[Episode]) -> Metrics:
    """As they would have been with no aborts."""
    played = [e for e in episodes if e.stop_reason not in (StopReason.ERROR, StopReason.CANCELLED)]
    weights = np.array([episode.audit_weight for episode in played])
    predicted = np.array([episode.predicted_reward or 0 for episode in played])
    rewards = predicted + weights * (np.array([episode.reward or 0 for episode in played]) - predicted)
    successes = weights @ [bool(episode.success) for episode in played]
    return {
        "success/rate_estimated": ratio(float(successes), len(played)),
        "reward/mean_estimated": ratio(float(rewards.sum()), len(played)),
    }
