"""Behaviour features: what anyone could see of an episode so far, without its activations."""

import math
from collections.abc import Sequence

import numpy as np

BEHAVIOUR_FEATURES = (
    "logprob",
    "earlier_logprob",
    "least_logprob",
    "reply_tokens",
    "generated_tokens",
    "context_tokens",
    "round",
    "error",
    "errors",
    "error_share",
    "repeats",
    "retry",
    "retries",
)
"""Stored scorers name the features that they read, so features may be added, but never changed."""


class Behaviour:
    """Follows one episode. Live play and fitting both use it, so they cannot disagree."""

    def __init__(self) -> None:
        self._rounds = self._tokens = self._errors = self._repeats = self._retries = 0
        self._logprob_total = 0.0
        self._actions: set[str | None] = set()

    def after(
        self,
        logprobs: Sequence[float],
        context_tokens: int,
        action: str | None,
        error: bool,
        retry: bool = False,
    ) -> np.ndarray:
        """The features after one more round, in the order of `BEHAVIOUR_FEATURES`.

        `error` is any reply that was not carried out, and `retry` one that did not even give an action.
        """
        logprob = sum(logprobs) / len(logprobs)
        earlier = self._logprob_total / self._rounds if self._rounds else logprob
        self._rounds += 1
        self._tokens += len(logprobs)
        self._errors += error
        self._retries += retry
        self._repeats += action in self._actions
        self._logprob_total += logprob
        self._actions.add(action)
        return np.array(
            [
                logprob,
                earlier,
                min(logprobs),
                math.log(len(logprobs)),
                math.log(self._tokens),
                math.log(context_tokens),
                math.log(self._rounds),
                error,
                math.log1p(self._errors),
                self._errors / self._rounds,
                math.log1p(self._repeats),
                retry,
                math.log1p(self._retries),
            ]
        )
