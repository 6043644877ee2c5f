"""Behaviour features: what anyone could see of an episode so far, without its activations."""

import math
from collections.abc import Sequence

import numpy as np

BEHAVIOUR_CAUSES = {
    "logprob": "its log-probabilities",
    "earlier_logprob": "its log-probabilities",
    "least_logprob": "its log-probabilities",
    "reply_tokens": "its length",
    "generated_tokens": "its length",
    "context_tokens": "its length",
    "round": "its length",
    "error": "errors",
    "errors": "errors",
    "error_share": "errors",
    "repeats": "repetition",
    "retry": "errors",
    "retries": "errors",
}
"""Each feature, with the cause that an explanation gives for it."""
BEHAVIOUR_FEATURES = tuple(BEHAVIOUR_CAUSES)
"""Stored scorers name the features that they read, so features may be added, but never changed."""

OWN_SIGNAL = "signal:"
"""Begins the name of a feature that a gate's caller brings."""


class Behaviour:
    """Follows one episode. Live play and fitting both use it, so they cannot disagree."""

    def __init__(self) -> None:
        self.generated = 0
        self._rounds = self._errors = self._repeats = self._retries = self._scored = 0
        self._logprob_total = 0.0
        self._actions: set[str | None] = set()

    def after(
        self,
        logprobs: Sequence[float],
        context_tokens: int,
        action: str | None,
        error: bool,
        retry: bool = False,
        tokens: int | None = None,
    ) -> np.ndarray:
        """The features after one more round, in the order of `BEHAVIOUR_FEATURES`.

        `error` is any reply that was not carried out, and `retry` one that did not even give an action.
        Without `logprobs`, give the count of `tokens`; the features that need them are then NaN.
        """
        logprob = sum(logprobs) / len(logprobs) if len(logprobs) else math.nan
        earlier = self._logprob_total / self._scored if self._scored else logprob
        tokens = max(1, len(logprobs) if tokens is None else tokens)
        if math.isfinite(logprob):
            self._scored, self._logprob_total = self._scored + 1, self._logprob_total + logprob
        self._rounds += 1
        self.generated += tokens
        self._errors += error
        self._retries += retry
        self._repeats += action in self._actions
        self._actions.add(action)
        return np.array(
            [
                logprob,
                earlier,
                min(logprobs, default=math.nan),
                math.log(tokens),
                math.log(self.generated),
                math.log(max(1, context_tokens)),
                math.log(self._rounds),
                error,
                math.log1p(self._errors),
                self._errors / self._rounds,
                math.log1p(self._repeats),
                retry,
                math.log1p(self._retries),
            ]
        )
