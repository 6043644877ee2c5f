"""A cascade applied turn by turn, in someone else's loop."""

from collections.abc import Callable

import numpy as np


class Watch:
    """One episode's history. Make it with `Cascade.watch`."""

    def __init__(self, flags: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        self._flags = flags
        self._scores: list[float] = []
        self._tokens: list[int] = []

    def should_abort(self, score: float, tokens: int) -> bool:
        """Call after each turn that did not end the episode, with the tokens that this turn generated.

        Pass NaN for a score that you lack: the episode then runs on.
        """
        if not tokens >= 0:
            raise ValueError(f"tokens is the count that this turn generated, so it cannot be {tokens}")
        self._scores.append(float(score) if np.isfinite(score) else np.nan)
        self._tokens.append(tokens)
        return bool(self._flags(np.array([self._scores]), np.array([self._tokens]))[0, -1])
