"""The contract between the episode loop and an engine."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Request:
    episode_id: str
    """An episode has one request at a time. The engine keeps its cache between them, until `release`."""
    token_ids: list[int]
    max_tokens: int
    stop_tokens: frozenset[int]
    seed: int
    layers: tuple[int, ...] = ()
    """Indices into transformers' `hidden_states`."""
    grammar: str | None = None
    """EBNF that the reply must match. A stop token may then come only at its end. vLLM also allows the
    checkpoint's end tokens there, so `stop_tokens` must include them."""


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    """The stop token included."""
    logprobs: list[float]
    """Under the distribution sampled from: after the grammar, temperature, top-k and top-p."""
    cut_off: bool
    """Whether `max_tokens` came before a stop token."""
    prefilled_tokens: int
    activations: np.ndarray | None
    """float32 `[layers, width]`, at the position that produced the last token."""
    observer_tokens: int = 0
    observer_seconds: float = 0.0
    """What the activations cost, if an observer gave them."""


class Engine(Protocol):
    """A collector's `update_weights`, `sleep` and `wake` also need `async load_weights(WeightFiles)`,
    `async sleep()` and `async wake()`. They are called only while there are no requests. If an engine has an
    attribute `dead`, and it is true after an error, its worker is restarted.
    """

    async def generate(self, request: Request) -> Generation: ...

    def release(self, episode_id: str) -> None:
        """Drop the episode's request, if it has one, and free its cache. Never blocks."""
        ...
