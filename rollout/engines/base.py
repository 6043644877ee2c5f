"""The contract between the episode loop and an engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from ..weights.files import WeightFiles

Description = dict[str, str | int]
"""`graph_mode`: `eager`, `compiled`, or the CUDA graphs in use. `prefill_tokens`: the most in one pass.
`kv_tokens`: the room in the cache. `preemptions`: requests that lost their cache, since the start."""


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
    pause_every: int | None = None
    """Return after so many tokens. Unless the episode is released, its next request goes on from there."""
    sampled: int = 0
    """After a pause: the tokens of the reply so far, which end `token_ids` and count towards `max_tokens`.
    The seed and the grammar stay the same, and so does the reply."""

    @property
    def room(self) -> int:
        """The most tokens that this call may return."""
        return min(self.max_tokens - self.sampled, self.pause_every or self.max_tokens)

    def pauses_after(self, tokens: list[int]) -> bool:
        """Whether the reply goes on after the `tokens` of this call."""
        return tokens[-1] not in self.stop_tokens and self.sampled + len(tokens) < self.max_tokens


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
    paused: bool = False
    """Whether the reply goes on."""


class Engine(Protocol):
    """If an engine has an attribute `dead`, and it is true after an error, its worker is restarted.

    One that honours a request's `pause_every` and `sampled` says so by a true attribute `pauses`.
    """

    async def generate(self, request: Request) -> Generation: ...

    def release(self, episode_id: str) -> None:
        """Drop the episode's request, if it has one, and free its cache. Never blocks."""
        ...


class ManagedEngine(Engine, Protocol):
    """An engine may have any of these. The async ones are called only while there are no requests."""

    async def load_weights(self, files: "WeightFiles") -> None: ...

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...

    async def describe(self) -> Description:
        """This one may be called at any time."""
        ...

    def token_seconds(self) -> list[float]:
        """What one more generated token, and one more prefilled token, cost while the slots are full."""
        ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do beyond `Engine`. The driver checks a call against these before it makes it."""

    load_weights: bool = False
    sleep: bool = False
    wake: bool = False
    token_seconds: bool = False
    tapped_layers: tuple[int, ...] | None = None
    """The only layers that it can give; None for any."""
    pauses: bool = False

    @classmethod
    def of(cls, engine: Engine) -> Self:
        methods = (hasattr(engine, name) for name in ("load_weights", "sleep", "wake", "token_seconds"))
        layers, pauses = getattr(engine, "tapped_layers", None), getattr(engine, "pauses", False)
        return cls(*methods, tapped_layers=layers, pauses=pauses)
