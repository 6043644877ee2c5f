"""The scoring side of an online gate. Each batch is judged by its own rule, which never changes."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..runtime.recovery import last_line
from ..scorer import QueryBatch, Verdicts
from .refit import Predictor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    number: int
    predictor: Predictor
    layers: tuple[int, ...]
    """Those that the queries bring."""
    threshold: float
    audit_probability: float
    aborts: int
    """The most that this replica may make."""


class OnlineScorer:
    """Runs as a Ray actor. A restart forgets the rules, and with them what was left of their budgets, so the
    episodes in progress play on.
    """

    def __init__(self) -> None:
        self._rules: dict[int, Rule] = {}
        self._aborts_left: dict[int, int] = {}

    def ready(self) -> None:
        pass

    def add(self, rule: Rule, still_used: list[int]) -> None:
        self._rules = {number: self._rules[number] for number in still_used if number in self._rules}
        self._aborts_left = {number: self._aborts_left[number] for number in self._rules}
        self._rules[rule.number], self._aborts_left[rule.number] = rule, rule.aborts

    def judge(self, batch: QueryBatch) -> Verdicts:
        count = len(batch.rounds)
        scores, predicted = np.full((2, count), np.nan)
        flags, chances = np.zeros(count, dtype=bool), np.ones(count)
        for number, rule in self._rules.items():
            if not len(rows := np.flatnonzero([number == each for each in batch.rules])):
                continue
            scores[rows], flags[rows] = _score(rule, batch, rows)
            good, bad = rule.predictor.success_reward, rule.predictor.failure_reward
            predicted[rows] = good + scores[rows] * (bad - good)
            # The chance is set before the coin is read, and flags ignore the budget. Unbiasedness needs both.
            for row in rows[flags[rows]]:
                if (coin := batch.coins[row]) is not None and self._aborts_left[number] > 0:
                    chances[row] = rule.audit_probability
                    self._aborts_left[number] -= coin >= rule.audit_probability
        return scores.tolist(), flags.tolist(), predicted.tolist(), chances.tolist()


def publish(rule: Rule, scorers: list[Any], still_used: list[int], timeout: float) -> None:
    """The replicas share the aborts. One that does not answer costs the batch its aborts, and no more."""
    import ray
    from ray.exceptions import RayError

    shares = (
        replace(rule, aborts=len(range(index, rule.aborts, len(scorers)))) for index in range(len(scorers))
    )
    calls = [scorer.add.remote(share, still_used) for scorer, share in zip(scorers, shares, strict=True)]
    try:
        ray.get(calls, timeout=timeout)
    except RayError as error:
        log.warning("The scorer is not answering, so this batch may play on: %s", last_line(error))


def _score(rule: Rule, batch: QueryBatch, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scorer, rounds, states = rule.predictor.scorer, batch.rounds[rows], None
    if scorer.layer is not None and batch.activations is not None:
        states = batch.activations[rows, rule.layers.index(scorer.layer)]
    now, scores = (np.arange(len(rows)), rounds - 1), batch.scores[rows]
    scores[now] = scorer.score(rounds, batch.behaviour[rows], states)
    return scores[now], rule.predictor.priority(scores, batch.tokens[rows])[now] > rule.threshold
