"""A recall that holds while the policy changes: how many aborts each batch may make, and how boldly to flag.

Nobody sees N, the successes that aborts have destroyed. A flagged success is audited with a chance p that is
fixed before its coin is tossed. For a bet b with (1 - p) e^b < 1, let c solve p e^-c + (1 - p) e^b = 1. Then
exp(b N - the sum of c over the audited successes) is a martingale, whatever the scores and the policy do. By
Ville's inequality, its mean over several bets stays under 1 / delta for ever with probability 1 - delta,
which bounds N after every batch. Within a batch, each abort counts as one more lost success.

Where the chance falls turn by turn, a success that survives adds the c of the chance that it ended with. The
product is still a martingale at every toss, since e^-c = (1 - (1 - p) e^b) / p is linear in 1 / p.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from pydantic import BaseModel, PrivateAttr

Guarantee = Literal["anytime", "expected"]
"""`anytime`: cumulative recall never falls under the target, with probability 1 - delta. `expected`: the
threshold is steered towards the target, and nothing is guaranteed."""

BETS = (0.6, 0.3, 0.15, 0.075, 0.04, 0.02, 0.01, 0.005)
MOST_AUDITS = 0.6
EARLY_AUDITS = 14.0
"""The bound cannot fall under about 7 / p. Auditing this over the budget keeps that to half of the budget."""
CUSHION = 25.0
"""Lost successes to hold in reserve, since one audited success raises the bound by a dozen."""
LEAST_BOLDNESS = 0.35


@dataclass(frozen=True)
class Grant:
    """The terms for one batch."""

    episodes: int
    audit_probability: float
    """The least chance that an episode may have of running to its end."""
    aborts: int
    """The most that it may make. After that, every flagged episode plays on."""
    flag_share: float
    """The share of the successes that the threshold should flag."""


class RecallBudget(BaseModel):
    """Call `grant` before each batch, and `settle` with its results, in the same order."""

    recall: float = 0.9
    delta: float = 0.05
    audit_probability: float = 0.1
    """The least; it is higher early on, and while the budget is short."""
    guarantee: Guarantee = "anytime"

    successes: int = 0
    aborted: int = 0
    lost_estimate: float = 0.0
    lost_bound: float = 0.0
    evidence: list[float | None] = [0.0] * len(BETS)
    """For each bet, the sum of c; None once audits have been too rare for it."""
    flag_rate: float = 0.0
    """Of the recent episodes."""
    _reserved: int = PrivateAttr(default=0)

    @property
    def budget(self) -> float:
        """The most successes that may have been lost by now."""
        return self.successes * (1 - self.recall) / self.recall

    def grant(self, episodes: int, concurrent: int = 1) -> Grant:
        """`concurrent` batches may be out at a time, and share what is left of the budget."""
        chance = max(self.audit_probability, min(MOST_AUDITS, EARLY_AUDITS / max(1, self.budget)))
        if self.guarantee == "expected":
            chance, aborts = self.audit_probability, episodes
            boldness = 1 + (self.budget - self.lost_estimate) / (2 * CUSHION)
        else:
            slack, flags = self.budget - self.lost_bound, self.flag_rate * episodes
            aborts = max(0, min(episodes, math.floor(min(slack - self._reserved, slack / concurrent))))
            boldness = slack / (concurrent * flags * (1 - chance) + CUSHION)
            if flags > aborts:  # audits that are spread evenly tell more than a budget that closes midway
                chance = max(chance, min(MOST_AUDITS, 1 - aborts / flags))
        self._reserved += aborts
        boldness = min(1, max(LEAST_BOLDNESS, boldness))
        return Grant(
            episodes, chance, aborts, boldness * (1 - self.recall) / (1 - min(self.audit_probability, 0.5))
        )

    def settle(
        self,
        grant: Grant,
        successes: int,
        flagged: int,
        aborted: int,
        audited_successes: int,
        chances: Sequence[float] = (),
    ) -> None:
        """`audited_successes` ran on by the coin at the grant's chance, and not for a closed budget.

        `chances` are those of any further audited successes.
        """
        self.release(grant)
        chances = [*[grant.audit_probability] * audited_successes, *chances]
        least = min([grant.audit_probability, *chances])
        self.successes += successes
        self.aborted += aborted
        self.lost_estimate += sum((1 - chance) / chance for chance in chances)
        weight = min(1, grant.episodes / 128)
        self.flag_rate += weight * (flagged / grant.episodes - self.flag_rate)
        if (grant.aborts or chances) and least < 1:
            self.evidence = [
                None
                if held is None or (1 - least) * math.exp(bet) >= 1
                else held + sum(_cost(bet, chance) for chance in chances)
                for bet, held in zip(BETS, self.evidence, strict=True)
            ]
        self.lost_bound = min(self.lost_bound + aborted, _bound(tuple(self.evidence), self.delta))

    def release(self, grant: Grant) -> None:
        """For a batch that is thrown away."""
        self._reserved -= grant.aborts

    def recall_at(self, lost: float) -> float | None:
        return self.successes / (self.successes + lost) if self.successes else None


Controller = RecallBudget
"""Its name in the first release."""


@lru_cache(maxsize=1)
def _bound(evidence: tuple[float | None, ...], delta: float) -> float:
    from scipy.optimize import brentq  # slow to import, and every worker imports this module

    live = [(bet, held) for bet, held in zip(BETS, evidence, strict=True) if held is not None]
    if not live:
        return math.inf
    (bets, held), limit = np.transpose(live), math.log(len(BETS) / delta)
    most = ((held + limit) / bets).min() + 1
    return float(np.asarray(brentq(lambda lost: np.logaddexp.reduce(bets * lost - held) - limit, 0, most)))


def _cost(bet: float, chance: float) -> float:
    return math.log(chance / (1 - (1 - chance) * math.exp(bet)))


def steered_threshold(peaks: np.ndarray, flag_share: float) -> float:
    """The lowest threshold that flags at most this share of successes, from `[successes, (peak, weight)]`."""
    values, weights = peaks[np.argsort(-peaks[:, 0])].T
    allowed = flag_share * (weights.sum() + 1) - 1  # the 1 stands for the next success
    if allowed < 0 or not len(values):
        return math.inf
    return float(values[min(len(values) - 1, np.searchsorted(weights.cumsum(), allowed, side="right"))])
