"""The contract between the episode loop and an engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from ..weights.files import WeightFiles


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
    """If an engine has an attribute `dead`, and it is true after an error, its worker is restarted."""

    async def generate(self, request: Request) -> Generation: ...

    def release(self, episode_id: str) -> None:
        """Drop the episode's request, if it has one, and free its cache. Never blocks."""
        ...


class ManagedEngine(Engine, Protocol):
    """An engine may have any of these. The async ones are called only while there are no requests."""

    async def load_weights(self, files: "WeightFiles") -> None: ...

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...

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

    @classmethod
    def of(cls, engine: Engine) -> Self:
        methods = (hasattr(engine, name) for name in ("load_weights", "sleep", "wake", "token_seconds"))
        return cls(*methods, tapped_layers=getattr(engine, "tapped_layers", None))
