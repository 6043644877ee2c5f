"""What the driver wants of a worker. It travels with the episodes, so a restarted worker catches up."""

from dataclasses import dataclass

from ..gating.types import SessionSetup
from .actors import Actor
from .folders import Folder


@dataclass(frozen=True)
class Weights:
    """The weights that a worker is to run. By default, they are those of the starting model."""

    version: int = 0
    key: str = ""
    """Tells apart two attempts at one version."""
    folder: Folder | None = None
    is_adapter: bool = False
    transferred: bool = False
    """Sent from GPU to GPU, so that no copy is kept."""
    lora_rank: int = 0
    """An adapter's, so that a worker that restarts makes room for it at once."""


@dataclass(frozen=True)
class GatePlan:
    """How a worker is to gate its episodes. The other fields are those of `Gating`."""

    scorers: tuple[Actor, ...] = ()
    """The replicas of the scorer, of which each worker asks one."""
    layers: tuple[int, ...] = ()
    """Every layer that an episode may ask for."""
    judge: str | None = None
    """The judge's folder."""
    setup: SessionSetup | None = None
    every_tokens: int | None = None
    errors_by_status: bool = False


@dataclass(frozen=True)
class Plan:
    model: str | Folder
    """A model id, or a folder on the driver."""
    tapped: tuple[int, ...]
    """Every layer that a gate may ask for. vLLM compiles them into its graph."""
    weights: Weights = Weights()
    gate: GatePlan = GatePlan()
    rules: dict[str, object] | None = None
    """Those of the environment on the driver. A worker with other data or code must not start."""
