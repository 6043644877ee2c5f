"""Keeps an online gate's recall above its target, however the policy and the scorer change.

With S successes seen, the target allows S * (1 - recall) / recall successes to have been aborted. Nobody sees
N, the number that really were, but the audits bound it:

- A flagged success runs on with a chance p that is fixed before its draw is read. Take a number b, a *bet*,
  with (1 - p) e^b < 1, and let c solve p e^-c + (1 - p) e^b = 1.
- Each such draw then multiplies exp(b N - the sum of c over the audited successes) by 1 on average, so that
  quantity is a martingale. Where the chance falls turn by turn, a success adds the c of the chance that it
  ended with. That is still a martingale, since e^-c is linear in 1 / p.
- An episode with partial credit u is u of a success, in S and in N. Its c solves the same equation with b u
  in place of b, so the martingale stays one.
- By Ville's inequality, its mean over several bets stays under 1 / delta for ever, with probability
  1 - delta. Solving for N gives a bound that holds after every batch.

A batch may abort only as many episodes as the allowed losses exceed that bound, as if each of its aborts
destroyed a success. So the recall holds whatever the threshold is. The threshold only decides how well
the budget is spent.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, PrivateAttr, field_validator

from .outcome import Outcome

Guarantee = Literal["anytime", "expected"]
"""With `anytime`, the recall over the run never falls under the target, with probability 1 - delta. With
`expected`, the threshold is only steered towards the target."""

BETS = (0.6, 0.3, 0.15, 0.075, 0.04, 0.02, 0.01, 0.005, 0.9)
"""Saved evidence is in this order. The last is the boldest bet that `MOST_AUDITS` allows."""
MOST_AUDITS = 0.6
"""The highest audit probability that a small budget can ask for."""
EARLY_AUDITS = 14.0
"""The bound cannot fall under about 7 / p. With p = this over the allowed losses, that takes half of them."""
RESERVE = 25.0
"""The lost successes to keep in hand, since one audited success raises the bound by a dozen."""
LEAST_BOLDNESS = 0.35
"""However short the budget is, the threshold flags this share of the successes that the target allows."""


class Survivor(NamedTuple):
    """An audit that would have been a loss, had it been aborted."""

    chance: float
    """Its final chance of running to its end."""
    credit: float = 1.0


@dataclass
class Allowance:
    """Holds what one batch may spend of the budget, and counts what it has spent."""

    audit_probability: float
    """The least chance that an episode may have of running to its end."""
    most_aborts: float
    """After this many aborts, every flagged episode runs on."""
    flag_share: float = 0.0
    """The share of the successes that the batch's threshold should flag."""

    episodes: int = 0
    flagged: int = 0
    aborted: int = 0
    running_audits: int = 0
    survivors: list[Survivor] = field(default_factory=list)
    """The audits that have ended, and are not known to have earned nothing."""

    @property
    def possible_aborts(self) -> float:
        """The most aborts that it can come to if it takes on no more. A running audit may yet be aborted."""
        return min(self.most_aborts, self.aborted + self.running_audits)

    def end_audit(self, outcome: Outcome | None) -> None:
        """Count an audit's end. One with no outcome or no reward might have succeeded, and counts as that."""
        if outcome is None or outcome.errored:
            self.survivors.append(Survivor(self.audit_probability))
        elif outcome.credit:
            self.survivors.append(Survivor(outcome.audit_probability or 1, outcome.credit))


class RecallBudget(BaseModel):
    """Call `allow` before each batch, and `settle` after it, in the same order."""

    recall: float = 0.9
    delta: float = 0.05
    audit_probability: float = 0.1
    """The least audit probability. A batch's own is higher while the budget is short."""
    guarantee: Guarantee | None = "anytime"
    """With None, no recall is promised, and every episode may be aborted."""

    successes: float = 0.0
    has_partial_credit: bool = False
    lost_bound: float = 0.0
    """The upper bound on the successes that aborts have destroyed."""
    lost_expected: float = 0.0
    """What the guarantee `expected` steers by: an estimate of the same that counts doubtful audits too."""
    evidence: list[float | None] = [0.0] * len(BETS)
    """For each bet, the sum of c. It is None once an audit probability has been too low for that bet."""
    flag_rate: float = 0.0
    """The share of the recent episodes that were flagged."""
    _reserved: float = PrivateAttr(default=0)
    """The aborts that have been allowed to batches that are not yet settled."""

    @field_validator("evidence")
    @classmethod
    def _add_newer_bets(cls, evidence: list[float | None]) -> list[float | None]:
        """A bet that a saved gate did not place from its start cannot be joined midway."""
        return evidence + [None] * (len(BETS) - len(evidence))

    @property
    def allowed_losses(self) -> float:
        return self.successes * (1 - self.recall) / self.recall

    @property
    def recall_bound(self) -> float | None:
        if self.guarantee != "anytime" or not self.successes:
            return None
        return self.successes / (self.successes + self.lost_bound)

    def add(self, credit: float) -> None:
        """Count how much of a success an episode was."""
        self.successes += credit
        self.has_partial_credit |= 0 < credit < 1

    def allow(self, episodes: int, concurrent: int = 1) -> Allowance:
        """Reserve aborts for a batch. `concurrent` batches may be open at once, and share what is left."""
        if self.guarantee != "anytime":
            chance = self.audit_probability
            aborts = episodes
            boldness = 1 + (self.allowed_losses - self.lost_expected) / (2 * RESERVE)
        else:
            early_chance = min(MOST_AUDITS, EARLY_AUDITS / max(1, self.allowed_losses))
            chance = max(self.audit_probability, early_chance)
            slack = self.allowed_losses - self.lost_bound
            own_slack = min(slack - self._reserved, slack / concurrent)
            aborts = max(0, min(episodes, math.floor(own_slack)))
            flags = self.flag_rate * episodes
            boldness = slack / (concurrent * flags * (1 - chance) + RESERVE)
            if flags > aborts:  # audits that are spread evenly tell more than a budget that closes midway
                chance = max(chance, min(MOST_AUDITS, 1 - aborts / flags))
        self._reserved += aborts
        # Audits save some of the flagged successes, so more may be flagged than may be lost.
        full_share = (1 - self.recall) / (1 - min(self.audit_probability, 0.5))
        return Allowance(
            audit_probability=chance,
            most_aborts=aborts,
            flag_share=min(1, max(LEAST_BOLDNESS, boldness)) * full_share,
        )

    def shrink(self, allowance: Allowance, most_aborts: float) -> None:
        """Take back the aborts that a batch will not use."""
        self._reserved -= allowance.most_aborts - most_aborts
        allowance.most_aborts = most_aborts

    def settle(self, allowance: Allowance) -> None:
        """Update the bound with a batch's aborts and audits. A running audit counts as a success."""
        self._reserved -= allowance.most_aborts
        survivors = [Survivor(allowance.audit_probability)] * allowance.running_audits + allowance.survivors
        self.lost_expected += sum(credit * (1 - chance) / chance for chance, credit in survivors)
        episodes = max(1, allowance.episodes)
        self.flag_rate += min(1, episodes / 128) * (allowance.flagged / episodes - self.flag_rate)
        if allowance.most_aborts or survivors:
            least_chance = min([allowance.audit_probability, *(each.chance for each in survivors)])
            self.evidence = [
                _add_evidence(total, bet, survivors, least_chance)
                for bet, total in zip(BETS, self.evidence, strict=True)
            ]
        # A batch cannot have lost more successes than it aborted episodes.
        by_counting = self.lost_bound + allowance.aborted
        by_martingale = _martingale_bound(tuple(self.evidence), self.delta)
        if not self.has_partial_credit:  # N is then a whole number
            by_martingale = float(np.floor(by_martingale + 1e-9))
        self.lost_bound = min(by_counting, by_martingale)


def _add_evidence(
    total: float | None, bet: float, survivors: list[Survivor], least_chance: float
) -> float | None:
    if total is None or (1 - least_chance) * math.exp(bet) >= 1:
        return None
    return total + sum(
        math.log(chance / (1 - (1 - chance) * math.exp(bet * credit))) for chance, credit in survivors
    )


@lru_cache(maxsize=1)  # most batches have no audited success, and leave the evidence as it was
def _martingale_bound(evidence: tuple[float | None, ...], delta: float) -> float:
    """Return the largest N at which the mean of exp(bet * N - evidence) over the bets is within 1 / delta."""
    from scipy.optimize import brentq  # it is slow to import, and every worker imports this module

    usable = [(bet, total) for bet, total in zip(BETS, evidence, strict=True) if total is not None]
    if not usable:
        return math.inf
    bets, totals = np.transpose(usable)
    limit = math.log(len(BETS) / delta)
    highest = ((totals + limit) / bets).min() + 1
    root = brentq(lambda lost: np.logaddexp.reduce(bets * lost - totals) - limit, 0, highest)
    return float(np.asarray(root))
