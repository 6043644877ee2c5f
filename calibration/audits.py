"""## Audits

At a cascade's first flag, a random draw lets the episode run to its end with probability
`gate.audit_probability`. These *audits* are a random sample of the flagged episodes, so each stands for
flagged / audited of them, which is far steadier than weighting by the nominal probability. They give the
estimates of tokens saved and recall, with 95% intervals, and of the success rate and reward.

While there are aborts but no audit, the estimates are null. With `gate.audit_probability=0`, nothing can
correct for aborts, so the advantages refuse such episodes. Audits cost their share of the saving, and win
back their share of the lost successes. A live run therefore saves less than the test part shows, at a higher
recall.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, stdtrit

TAIL = 0.025


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass
class AuditTally:
    """Running totals, of constant size. An estimate is None while there are aborts but no audit."""

    aborted: int = 0
    finished: int = 0
    """Episodes with a known outcome, the audited included."""
    successes: int = 0
    reward: float = 0.0
    audited: int = 0
    audited_successes: int = 0
    audited_reward: float = 0.0
    tokens_after_flag: float = 0.0
    squared_tokens_after_flag: float = 0.0

    def add_aborted(self) -> None:
        self.aborted += 1

    def add_finished(self, success: bool, reward: float, tokens_after_flag: int | None = None) -> None:
        """`tokens_after_flag` is given for an audited episode alone."""
        self.finished += 1
        self.successes += success
        self.reward += reward
        if tokens_after_flag is not None:
            self.audited += 1
            self.audited_successes += success
            self.audited_reward += reward
            self.tokens_after_flag += tokens_after_flag
            self.squared_tokens_after_flag += tokens_after_flag**2

    def tokens_saved(self) -> Estimate | None:
        if not self.aborted:
            return Estimate(0.0, 0.0, 0.0)
        if not (count := self.audited):
            return None
        mean = self.tokens_after_flag / count
        # Most doomed episodes run to the cap and a few end early, so a small sample often shows no spread
        # at all. Half an imagined episode that ended at its flag keeps the interval honest.
        squares = max(0.0, self.squared_tokens_after_flag - count * mean**2) + mean**2 / 2
        error = math.sqrt(squares / count * (1 / count + 1 / self.aborted))
        margin = float(stdtrit(count, 1 - TAIL)) * error
        return Estimate(
            self.aborted * mean, self.aborted * max(0.0, mean - margin), self.aborted * (mean + margin)
        )

    def recall(self) -> Estimate | None:
        """Of the episodes that would have succeeded, the share that did. None until one succeeds."""
        if not self.successes or (self.aborted and not self.audited):
            return None
        if not self.aborted:
            return Estimate(1.0, 1.0, 1.0)
        count, hits = self.audited, self.audited_successes

        def recall_at(lost: float) -> float:
            return self.successes / (self.successes + lost)

        value = recall_at(self.aborted * hits / count)
        if count > 1 and hits:
            # A ratio of estimates is biased upwards; the jackknife removes that to first order.
            without_hit = recall_at(self.aborted * (hits - 1) / (count - 1))
            without_miss = recall_at(self.aborted * hits / (count - 1))
            value = count * value - (count - 1) * (hits * without_hit + (count - hits) * without_miss) / count
        fewest, most = self._lost_interval()
        low, high = recall_at(most), recall_at(fewest)
        return Estimate(min(max(value, low), high), low, high)

    def success_rate(self) -> float | None:
        """What it would have been with no aborts."""
        return self._mean(self.successes, self.audited_successes)

    def mean_reward(self) -> float | None:
        """What it would have been with no aborts."""
        return self._mean(self.reward, self.audited_reward)

    def _mean(self, observed: float, audited: float) -> float | None:
        if not self.finished or (self.aborted and not self.audited):
            return None
        return (observed + audited * self.aborted / max(1, self.audited)) / (self.finished + self.aborted)

    def _lost_interval(self) -> tuple[int, int]:
        """The numbers of lost successes that a mid-p hypergeometric test of the audits does not reject."""

        def log_choose(total: int, chosen: np.ndarray) -> np.ndarray:
            return -math.log(total + 1) - betaln(total - chosen + 1, chosen + 1)

        def lower_tail(lost: int) -> float:
            good = lost + self.audited_successes
            bad = self.aborted + self.audited - good
            hits = np.arange(max(0, self.audited - bad), self.audited_successes + 1)
            ways = log_choose(good, hits) + log_choose(bad, self.audited - hits)
            chances = np.exp(ways - log_choose(good + bad, np.array(self.audited)))
            return float(chances.sum() - chances[-1] / 2)

        candidates = range(self.aborted + 1)
        fewest = bisect_left(candidates, True, key=lambda lost: lower_tail(lost) <= 1 - TAIL)
        most = bisect_left(candidates, True, key=lambda lost: lower_tail(lost) < TAIL) - 1
        return fewest, most
