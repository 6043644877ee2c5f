"""Estimates what a gate's aborts have saved and lost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel
from scipy.special import betaincinv, ndtri, stdtrit

from .examples import Example
from .outcome import Outcome
from .types import Metrics

TAIL = 0.025
"""Each end of an interval is wrong this often."""


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def with_interval(key: str, estimate: Estimate | None) -> Metrics:
    keys = (key, f"{key}_low", f"{key}_high")
    return dict(zip(keys, estimate, strict=True)) if estimate else dict.fromkeys(keys)


class AuditSums(BaseModel):
    """Sums over the audits, each weighted by the number of aborted episodes that it stands for.

    An audit that had the chance p of running to its end stands for 1 / p - 1 aborted episodes like it.
    """

    weight: float = 0.0
    squared_weight: float = 0.0
    successes: float = 0.0
    partial_credit: float = 0.0
    reward: float = 0.0
    tokens: float = 0.0
    """Of each audit, the tokens that an abort would have avoided."""
    squared_tokens: float = 0.0

    @property
    def effective_count(self) -> float:
        """The number of equally weighted audits that would tell as much."""
        return self.weight**2 / self.squared_weight


class PassedOverSums(BaseModel):
    """Estimates the totals of the episodes that `wants` kept from starting.

    An episode whose group had the chance q of running stands for 1 / q - 1 of them.
    """

    episodes: float = 0.0
    successes: float = 0.0
    reward: float = 0.0
    tokens: float = 0.0
    weighted_episodes: int = 0
    weighted_groups: int = 0
    """These two count what ran with a chance under 1."""
    variance_weight: float = 0.0
    """The sum of (1 - q) / q² over the episodes."""

    def add(self, outcome: Outcome, tokens: Sequence[int]) -> None:
        share = outcome.group_weight - 1
        self.episodes += share
        self.successes += share * outcome.weight * bool(outcome.success)
        self.reward += share * (outcome.estimated_reward or 0)
        self.tokens += share * weighted_tokens(tokens, outcome.audit_turn_weights)
        self.weighted_episodes += share > 0
        self.variance_weight += share * outcome.group_weight

    def margin(self, rate: float) -> float:
        """Return the 95% margin, in successes, that the choice of groups adds around a rate of success."""
        group_size = self.weighted_episodes / max(1, self.weighted_groups)
        # The tasks that are passed over nearly always end one way, and the worse of the two is assumed.
        return float(ndtri(1 - TAIL)) * max(rate, 1 - rate) * math.sqrt(group_size * self.variance_weight)


class Accounts(BaseModel):
    """Keeps running totals over episodes, and gives every estimate that rests on audits.

    The audits are a random sample of the episodes that might have been aborted. Their weighted mean
    estimates what one aborted episode would have done, and the number of aborts is known exactly. That is
    far less noisy than trusting the weights to add up to that number. While there are aborts but no audit,
    every estimate is None.
    """

    episodes: int = 0
    succeeded: int = 0
    partial_credit: float = 0.0
    """The total `credit` of the episodes that are no whole successes."""
    aborted: int = 0
    audited: int = 0
    errors: int = 0
    lost: int = 0
    """The sessions that were never finished. They are not among the `episodes`."""
    in_characters: int = 0
    unseen_tasks: int = 0
    decisions: int = 0
    unanswered: int = 0
    generated: int = 0
    reward: float = 0.0
    rewarded: int = 0
    """The episodes that the mean reward is over: those that finished, and those that were aborted."""
    unaudited: int = 0
    """The aborts that had no chance of an audit. After one, nothing can be estimated."""
    audits: AuditSums = AuditSums()
    audited_successes: int = 0
    tokens_after_flag: int = 0
    """These two are plain totals over the audits. In shadow mode, they are what aborts would have cost and
    saved."""
    wanted_groups: int = 0
    passed_over_groups: int = 0
    passed_over: PassedOverSums = PassedOverSums()
    saved_gpu_seconds: float = 0.0
    saved_money: float = 0.0
    """These two are kept by a caller that knows the devices."""

    def add(self, outcome: Outcome, tokens: Sequence[int]) -> None:
        """Count an episode, given the tokens that each of its turns generated."""
        self.episodes += 1
        self.succeeded += bool(outcome.success)
        self.partial_credit += 0 if outcome.success else outcome.credit
        self.aborted += outcome.aborted
        self.unaudited += outcome.audit_probability == 0
        self.errors += outcome.errored
        self.rewarded += not outcome.errored
        self.reward += outcome.reward or 0
        self.in_characters += outcome.counted == "characters"
        self.generated += outcome.tokens
        if outcome.audited:
            self._add_audit(outcome, tokens)
        if outcome.group_weight != 1 and not outcome.errored:
            self.passed_over.add(outcome, tokens)

    def add_answer(self, group_weight: float) -> None:
        """Count an answer of `wants`."""
        self.wanted_groups += group_weight > 0
        self.passed_over_groups += group_weight == 0
        self.passed_over.weighted_groups += group_weight > 1

    def add_decisions(self, example: Example) -> None:
        scores = example.scores
        if example.checkpoints:  # a turn that has no checkpoint was never asked about
            scores = [scores[each.turn - 1] for each in example.checkpoints if each.turn <= len(scores)]
        self.decisions += len(scores)
        self.unanswered += scores.count(None)

    def _add_audit(self, outcome: Outcome, tokens: Sequence[int]) -> None:
        self.audited += 1
        self.audited_successes += bool(outcome.success)
        self.tokens_after_flag += int(sum(tokens[outcome.flag_turn :]))
        weight = outcome.weight - 1
        if weight <= 0:
            return
        # The chance of never running each turn, given that the episode is aborted at some point.
        chance_of_abort = 1 - 1 / outcome.weight
        shares = [(1 - 1 / turn_weight) / chance_of_abort for turn_weight in outcome.audit_turn_weights]
        avoided = weighted_tokens(tokens, shares)
        self.audits.weight += weight
        self.audits.squared_weight += weight**2
        self.audits.successes += weight * bool(outcome.success)
        self.audits.partial_credit += 0 if outcome.success else weight * outcome.credit
        self.audits.reward += weight * (outcome.reward or 0)
        self.audits.tokens += weight * avoided
        self.audits.squared_tokens += weight * avoided**2

    @property
    def credit(self) -> float:
        """The successes that were kept, as the recall counts them."""
        return self.succeeded + self.partial_credit

    @property
    def _estimable(self) -> bool:
        return not self.unaudited and (not self.aborted or self.audits.weight > 0)

    def _over_aborts(self, weighted_sum: float) -> float:
        """Turn a sum of `audits` into the total that the aborted episodes would have had."""
        return self.aborted * weighted_sum / self.audits.weight if self.aborted else 0.0

    def tokens_saved(self) -> Estimate | None:
        if not self._estimable:
            return None
        if not self.aborted:
            return Estimate(0.0, 0.0, 0.0)
        count = self.audits.effective_count
        mean = self.audits.tokens / self.audits.weight
        variance = max(0.0, self.audits.squared_tokens / self.audits.weight - mean**2)
        # Most doomed episodes run to the cap and a few end early, so a small sample often shows no spread
        # at all. Half an imagined episode that ended at its flag keeps the interval honest.
        variance += mean**2 / 2 / count
        margin = float(stdtrit(count, 1 - TAIL)) * math.sqrt(variance * (1 / count + 1 / self.aborted))
        return Estimate(
            value=self.aborted * mean,
            low=self.aborted * max(0.0, mean - margin),
            high=self.aborted * (mean + margin),
        )

    def passed_over_episodes(self) -> float:
        """Estimate the episodes that `wants` kept from starting, from the exact count of their groups."""
        sums = self.passed_over
        return self.passed_over_groups * sums.weighted_episodes / max(1, sums.weighted_groups)

    def passed_over_tokens(self) -> float:
        """Estimate the tokens that those episodes would have generated."""
        tokens_each = ratio(self.passed_over.tokens, self.passed_over.episodes) or 0.0
        return self.passed_over_episodes() * tokens_each

    def recall(self) -> Estimate | None:
        """Estimate the share of the would-be successes that were kept. It is None until one succeeds."""
        if not self._estimable or not self.credit:
            return None
        if not self.aborted:
            return Estimate(1.0, 1.0, 1.0)

        def recall_at(lost_share: float) -> float:
            return self.credit / (self.credit + self.aborted * lost_share)

        count = self.audits.effective_count
        share, least_lost, most_lost = self._lost_share(self.audits.successes + self.audits.partial_credit)
        low = recall_at(most_lost)
        high = recall_at(least_lost)
        value = recall_at(share)
        if count >= 2:  # a ratio of estimates is biased upwards, and this removes the leading term
            lost_variance = self.aborted**2 * share * (1 - share) / (count - 1)
            value /= 1 + value**2 * lost_variance / self.credit**2  # subtracting it could overshoot
        return Estimate(value=min(max(value, low), high), low=low, high=high)

    def success_rate(self) -> Estimate | None:
        """Estimate what the success rate would have been, had no episode been aborted or passed over.

        The interval is for the mean chance of success on the tasks that were run. So it allows for the luck
        of each episode and of the audits, but not for the choice of tasks, if a task has several episodes.
        """
        episodes = self.episodes - self.errors
        offered = episodes + self.passed_over.episodes
        if not self._estimable or not offered:
            return None
        lost = self._lost_share(self.audits.successes) if self.aborted else Estimate(0.0, 0.0, 0.0)
        successes = self.succeeded + self.aborted * lost.value + self.passed_over.successes
        value = min(1.0, max(0.0, successes / offered))
        sampled = _share_among(value, size=episodes)
        # The three errors are independent, so on each side their margins add as squares.
        aborted_share = self.aborted / episodes
        by_choice = self.passed_over.margin(value) / offered
        below = math.hypot(value - sampled.low, aborted_share * (lost.value - lost.low), by_choice)
        above = math.hypot(sampled.high - value, aborted_share * (lost.high - lost.value), by_choice)
        return Estimate(value=value, low=max(0.0, value - below), high=min(1.0, value + above))

    def _lost_share(self, audited: float) -> Estimate:
        """Estimate the share of the aborted episodes that would have succeeded, from a sum of `audits`."""
        # The aborted episodes are a finite sample too, so their noise is added to that of the audits.
        size = 1 / (1 / self.audits.effective_count + 1 / self.aborted)
        return _share_among(min(1.0, audited / self.audits.weight), size=size)

    def mean_reward(self) -> float | None:
        """Estimate what the mean reward would have been, had no episode been aborted or passed over."""
        if not self._estimable:
            return None
        total = self.reward + self._over_aborts(self.audits.reward) + self.passed_over.reward
        return ratio(total, self.rewarded + self.passed_over.episodes)

    def metrics(self) -> Metrics:
        saved = self.tokens_saved()
        return {
            "episodes/total": self.episodes,
            "episodes/succeeded": self.succeeded,
            "episodes/aborted": self.aborted,
            "episodes/audited": self.audited,
            "episodes/lost": self.lost,
            "episodes/counted_in_characters": self.in_characters,
            "episodes/unseen_tasks": self.unseen_tasks,
            "groups/wanted": self.wanted_groups,
            "groups/passed_over": self.passed_over_groups,
            "groups/passed_over_tokens_estimated": self.passed_over_tokens(),
            "stop/error": self.errors,
            "tokens/generated": self.generated,
            "audits/succeeded": self.audited_successes,
            "audits/tokens_after_flag": self.tokens_after_flag,
            "gate/decisions": self.decisions,
            "gate/unanswered": self.unanswered,
            **with_interval("saved/tokens_estimated", saved),
            "saved/fraction_estimated": ratio(saved.value, saved.value + self.generated) if saved else None,
            **with_interval("recall/estimated", self.recall()),
            **with_interval("success/rate_estimated", self.success_rate()),
            "reward/mean_estimated": self.mean_reward(),
        }


def _share_among(share: float, *, size: float) -> Estimate:
    """Give a share of so many trials Jeffreys' interval, which has a width even if none of them succeeded."""
    hits = share * size + 0.5
    misses = (1 - share) * size + 0.5
    low = float(betaincinv(hits, misses, TAIL)) if share > 0 else 0.0
    high = float(betaincinv(hits, misses, 1 - TAIL)) if share < 1 else 1.0
    return Estimate(value=share, low=min(low, share), high=max(high, share))


def weighted_tokens(tokens: Sequence[float], values: Sequence[float]) -> float:
    return sum(count * value for count, value in zip(tokens, values, strict=True))
