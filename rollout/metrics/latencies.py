"""Percentiles of a stream of durations, in bounded memory."""

import math
from collections import Counter
from collections.abc import Iterable

_BUCKET = 1.02
"""The ratio that a bucket spans, so a percentile is within 1%."""


class Latencies:
    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, seconds: Iterable[float]) -> None:
        self._counts.update(round(math.log(max(each, 1e-6), _BUCKET)) for each in seconds)

    def percentile(self, percent: float) -> float | None:
        left = self._counts.total() * percent / 100
        for bucket in sorted(self._counts):
            left -= self._counts[bucket]
            if left <= 0:
                return _BUCKET**bucket
        return None
