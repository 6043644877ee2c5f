"""Compares the sampler's log-probabilities with the trainer's, which shows a lost update of the weights."""

import logging
import math
from typing import Any

import numpy as np

from ..gating.types import Metrics

log = logging.getLogger(__name__)

LARGE_GAP = 0.05
"""In nats a token. A rule of thumb, which leaves room for two sets of bfloat16 kernels."""


class GapWatch:
    """Measures the gap in each step: `add` the step's tokens, in any number of parts, and then `close` it."""

    def __init__(self) -> None:
        self.parts: list[tuple[float, float, int]] = []
        """Each part's total gap, largest gap and tokens. With several ranks, gather them before `close`."""
        self._limit = LARGE_GAP

    def add(self, sampled: Any, trained: Any, mask: Any) -> None:
        """Take in arrays or tensors of one shape. `mask` is not 0 at the tokens that the policy sampled."""
        sampled = _array(sampled)
        trained = _array(trained)
        mask = _array(mask)
        if not sampled.shape == trained.shape == mask.shape:
            raise ValueError(
                f"the trainer's log-probabilities have the shape {trained.shape}, the sampler's "
                f"{sampled.shape}, and the mask {mask.shape}"
            )
        counted = (mask != 0) & np.isfinite(sampled)  # a sampler's NaN is no fault of the weights
        gaps = np.abs(trained[counted] - sampled[counted])
        self.parts.append((float(gaps.sum()), float(gaps.max(initial=0)), gaps.size))

    def close(self, warns: bool = True) -> Metrics:
        """Return the step's metrics. Warn of a large gap, and again whenever that has doubled."""
        sums, largest, counts = np.reshape(self.parts, (-1, 3)).T
        self.parts = []
        if not counts.sum():
            return {"sampler/logprob_gap": None, "sampler/logprob_gap_max": None}
        mean = float(sums.sum() / counts.sum())
        large = math.isnan(mean) or mean > self._limit
        if warns and large and self._limit < math.inf:
            self._limit = 2 * mean if math.isfinite(mean) else math.inf
            log.warning(
                "The sampler's log-probabilities differ from the trainer's by %.3f a token, so it is not "
                "running the policy that is trained. Check that each update reaches it, and that both have "
                "the same starting model, precision and temperature, with no dropout in the trainer.",
                mean,
            )
        return {"sampler/logprob_gap": mean, "sampler/logprob_gap_max": float(largest.max())}


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().float().cpu()
    return np.asarray(values, np.float64)
