"""What a gate's aborts have saved and cost. Each audit is weighted by its own chance, which may vary."""

import math

from pydantic import BaseModel

from ..types import Metrics, ratio
from .dataset import Example


class Accounts(BaseModel):
    episodes: int = 0
    succeeded: int = 0
    aborted: int = 0
    audited: int = 0
    errors: int = 0
    lost: int = 0
    """Sessions that were never finished. They are not among the `episodes`."""
    in_characters: int = 0
    unseen_tasks: int = 0
    decisions: int = 0
    unanswered: int = 0
    generated: int = 0
    saved: float = 0.0
    saved_variance: float = 0.0
    lost_successes: float = 0.0
    reward: float = 0.0
    rewarded: int = 0
    unaudited: int = 0
    """Aborts that had no chance of an audit. After one, nothing can be estimated."""
    saved_gpu_seconds: float = 0.0
    saved_money: float = 0.0
    """These two are kept by a caller that knows the devices."""
    audited_successes: int = 0
    tokens_after_flag: int = 0
    """These two start from 0 in a gate that was saved without them."""

    def add(self, example: Example) -> None:
        outcome, asked = example.outcome, example.checkpoints
        self.episodes += 1
        self.succeeded += bool(outcome.success)
        self.aborted += outcome.aborted
        self.in_characters += outcome.counted == "characters"
        self.generated += outcome.tokens
        scores = [example.scores[each.turn - 1] for each in asked if each.turn <= len(example.scores)]
        scores = scores if asked else example.scores
        self.decisions += len(scores)
        self.unanswered += scores.count(None)
        if outcome.audit_probability == 0:
            self.unaudited += 1
        elif (reward := outcome.corrected_reward) is None:
            self.errors += 1
        else:
            self.reward, self.rewarded = self.reward + reward, self.rewarded + 1
        if outcome.flag_turn is None or not outcome.audit_probability:
            return
        if outcome.reward is not None:
            self.audited += 1
            self.audited_successes += bool(outcome.success)
            self.tokens_after_flag += int(sum(example.tokens[outcome.flag_turn :]))
            self.lost_successes += (outcome.weight - 1) * bool(outcome.success)
        if outcome.reward is not None or outcome.aborted:
            earlier = 0.0
            for tokens, weight in zip(example.tokens, outcome.turn_weights, strict=True):
                hidden = tokens * max(0, weight - 1)
                self.saved_variance += tokens * weight * (hidden + 2 * earlier)
                earlier += hidden
            self.saved += earlier

    def metrics(self) -> Metrics:
        margin, successes = 1.96 * math.sqrt(self.saved_variance), self.succeeded + self.lost_successes
        estimates = {
            "saved/tokens_estimated": self.saved,
            "saved/tokens_estimated_low": max(0, self.saved - margin),
            "saved/tokens_estimated_high": self.saved + margin,
            "saved/fraction_estimated": ratio(self.saved, self.saved + self.generated),
            "recall/estimated": ratio(self.succeeded, successes),
            "success/rate_estimated": ratio(successes, self.episodes - self.errors),
            "reward/mean_estimated": ratio(self.reward, self.rewarded),
        }
        return {
            "episodes/total": self.episodes,
            "episodes/succeeded": self.succeeded,
            "episodes/aborted": self.aborted,
            "episodes/audited": self.audited,
            "episodes/lost": self.lost,
            "episodes/counted_in_characters": self.in_characters,
            "episodes/unseen_tasks": self.unseen_tasks,
            "stop/error": self.errors,
            "tokens/generated": self.generated,
            "audits/succeeded": self.audited_successes,
            "audits/tokens_after_flag": self.tokens_after_flag,
            "gate/decisions": self.decisions,
            "gate/unanswered": self.unanswered,
            **(dict.fromkeys(estimates) if self.unaudited else estimates),
        }
