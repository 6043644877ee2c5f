"""The scoring side of a gate: probes and a calibrated cascade, applied to a batch of episodes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..calibration import Cascade
from ..probes import Scorer
from .gate import Query


@dataclass(frozen=True, eq=False)
class QueryBatch:
    """Queries as a few arrays, which cross between processes far faster than many small objects."""

    rounds: np.ndarray
    activations: np.ndarray | None
    behaviour: np.ndarray
    scores: np.ndarray
    """`[episodes, rounds]`; NaN from each episode's current round on."""
    tokens: np.ndarray
    rules: list[int | None]
    coins: list[float | None]

    @classmethod
    def of(cls, queries: list[Query]) -> Self:
        rounds = np.array([len(query.tokens) for query in queries])
        ahead = rounds[:, None] - np.arange(rounds.max())
        scores, tokens = np.full(ahead.shape, np.nan), np.zeros(ahead.shape, dtype=np.int32)
        scores[ahead > 1] = [score for query in queries for score in query.earlier_scores]
        tokens[ahead > 0] = [count for query in queries for count in query.tokens]
        activations = [query.activation for query in queries if query.activation is not None]
        behaviour = np.array([query.behaviour for query in queries])
        rules, coins = [query.rule for query in queries], [query.coin for query in queries]
        states = np.array(activations) if activations else None
        return cls(rounds, states, behaviour, scores, tokens, rules, coins)


Verdicts = tuple[list[Any], ...]
"""A list for each field of `Verdict`."""


def scorer_of(cascade: Cascade) -> Scorer:
    if cascade.scorer is None:
        raise ValueError(
            "this cascade came from a score table, so it has no probes; calibrate on a run folder"
        )
    return Scorer.model_validate(cascade.scorer)


class ProbeScorer:
    """Runs as a Ray actor. It keeps nothing between calls, so a restart loses nothing."""

    def __init__(self, cascade: Cascade) -> None:
        self._cascade = cascade
        self._scorer = scorer_of(cascade)

    def ready(self) -> None:
        pass

    def judge(self, batch: QueryBatch) -> Verdicts:
        """Each episode's score, and whether the cascade flags it at its current round."""
        now = np.arange(len(batch.rounds)), batch.rounds - 1
        scores = batch.scores.copy()
        scores[now] = self._scorer.score(batch.rounds, batch.behaviour, batch.activations)
        flags = self._cascade.flags(scores, batch.tokens)
        return scores[now].tolist(), flags[now].tolist(), (1 - scores[now]).tolist()
