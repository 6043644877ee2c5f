"""The interface that every engine has, whether it is built in or a user's own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from ..weights.files import WeightFiles

Description = dict[str, str | int]
"""What `ManagedEngine.describe` returns."""


@dataclass(frozen=True)
class Request:
    """One model call of one episode."""

    episode_id: str
    """An episode has one request at a time. The engine may keep its cache between them, until `release`."""
    token_ids: list[int]
    """The whole prompt. It extends the episode's previous prompt and reply."""
    max_tokens: int
    """The most tokens in the whole reply, including its stop token."""
    stop_tokens: frozenset[int]
    """The reply ends with the first of these that is sampled."""
    seed: int
    """Seeds the sampling of this reply; from 0 to 2**63 - 1. The same request should get the same reply."""
    layers: tuple[int, ...] = ()
    """The indices into transformers' `hidden_states` to return as `activations`; empty if none is wanted."""
    grammar: str | None = None
    """Under `sampling.constrain`: EBNF, in xgrammar's dialect, that the reply must match. A stop token may
    come only once it has matched. `stop_tokens` then includes the checkpoint's end tokens.
    """
    pause_every: int | None = None
    """Under `gate.every_tokens`: return after this many tokens, even if the reply is not over. Unless the
    episode is released, its next request continues the reply.
    """
    sampled: int = 0
    """After a pause: how many tokens at the end of `token_ids` belong to the reply so far. They count towards
    `max_tokens` and the grammar. The seed is unchanged, and the reply should continue as if it had not
    paused.
    """

    @property
    def room(self) -> int:
        """The most tokens that this call may return."""
        return min(self.max_tokens - self.sampled, self.pause_every or self.max_tokens)

    def pauses_after(self, tokens: list[int]) -> bool:
        """Whether the reply goes on after the `tokens` of this call: the value for `Generation.paused`."""
        return tokens[-1] not in self.stop_tokens and self.sampled + len(tokens) < self.max_tokens


@dataclass(frozen=True)
class Generation:
    """The answer to a `Request`."""

    token_ids: list[int]
    """The new tokens, including any stop token: at least one, and at most `request.room`."""
    logprobs: list[float]
    """One for each token, under the distribution sampled from: after the grammar, temperature, top-k and
    top-p.
    """
    cut_off: bool
    """True if the reply reached `max_tokens` without a stop token. False for a pause."""
    prefilled_tokens: int
    """Prompt tokens that this call computed, leaving out those found in a cache."""
    activations: np.ndarray | None
    """float32 `[layers, width]`: `hidden_states[L]` for each L in `request.layers`, at the position that
    produced the last token. As in transformers, the last layer's comes after the final norm. None if no
    layers were asked for, which is always so with the observer.
    """
    observer_tokens: int = 0
    """Tokens that the observer read. An engine leaves it at 0."""
    observer_seconds: float = 0.0
    """Seconds that the observer took. An engine leaves it at 0."""
    paused: bool = False
    """True if the call stopped at `pause_every`, and the reply goes on."""


class Engine(Protocol):
    """What every engine must have. It may also have three attributes:

    - `pauses`: true if it obeys `pause_every` and `sampled`. `gate.every_tokens` requires it.
    - `tapped_layers`: a tuple of the only layers that it can return. Without it, any may be asked for.
    - `dead`: if true after an error, its worker is restarted.
    """

    async def generate(self, request: Request) -> Generation:
        """Sample a reply.

        Up to `workers.slots` calls run at once on one event loop, so do heavy work elsewhere and await it. A
        call may be cancelled. An exception makes the episode's attempt an error.
        """
        ...

    def release(self, episode_id: str) -> None:
        """Drop an ended episode's request and cache. It must not block, or fail for an unknown id."""
        ...


class ManagedEngine(Engine, Protocol):
    """Optional methods. A call to the collector that needs a missing one is refused.

    `load_weights`, `sleep` and `wake` are called only while there are no requests.
    """

    async def load_weights(self, files: "WeightFiles") -> None:
        """For `Collector.update_weights`: replace the weights and any adapter, and clear all caches."""
        ...

    async def sleep(self) -> None:
        """For `Collector.sleep`: free the GPU's memory. It needs `wake` too."""
        ...

    async def wake(self) -> None:
        """Undo `sleep`, with the same weights."""
        ...

    async def describe(self) -> Description:
        """For `doomcut doctor`, at any time: a dict with these four keys.

        - `graph_mode`: `eager`, `compiled`, or the kind of CUDA graphs in use.
        - `prefill_tokens`: the most prompt tokens in one pass.
        - `kv_tokens`: the tokens that the KV cache holds.
        - `preemptions`: how many requests have lost their cache since the start.
        """
        ...

    def token_seconds(self) -> list[float]:
        """The seconds that one more generated and one more prefilled token cost, with all slots busy."""
        ...

    def close(self) -> None:
        """End the engine's threads and processes."""
        ...


@dataclass(frozen=True)
class Capabilities:
    """What doomcut found on an engine, as in `collector.workers[0].capabilities`. You do not create it."""

    load_weights: bool = False
    """Whether it has the method `load_weights`."""
    sleep: bool = False
    """Whether it has the method `sleep`."""
    wake: bool = False
    """Whether it has the method `wake`."""
    token_seconds: bool = False
    """Whether it has the method `token_seconds`."""
    tapped_layers: tuple[int, ...] | None = None
    """The only layers that it can return; None for any."""
    pauses: bool = False
    """Whether it can pause inside a reply."""

    @classmethod
    def of(cls, engine: Engine) -> Self:
        return cls(
            load_weights=hasattr(engine, "load_weights"),
            sleep=hasattr(engine, "sleep"),
            wake=hasattr(engine, "wake"),
            token_seconds=hasattr(engine, "token_seconds"),
            tapped_layers=getattr(engine, "tapped_layers", None),
            pauses=getattr(engine, "pauses", False),
        )
