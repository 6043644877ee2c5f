"""doomcut stops the doomed episodes of an RL rollout loop, and keeps a promised share of the successes."""

# The other folders become subpackages of this one only when they are installed.
# pyright: reportMissingImports=false

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .rollout.gating import Decision, Gate, Outcome, Session, advantages
    from .rollout.loops import GatedEnv, GatedEpisode
    from .rollout.runtime.shared_gate import SharedGate
    from .rollout.transcripts import read_transcripts

__all__ = [
    "Decision",
    "Gate",
    "GatedEnv",
    "GatedEpisode",
    "Outcome",
    "Session",
    "SharedGate",
    "advantages",
    "read_transcripts",
]

# Both distributions, doomcut and doomcut-light, read their version from this line.
__version__ = "0.3.0"

_HOMES = {
    "GatedEnv": "loops",
    "GatedEpisode": "loops",
    "SharedGate": "runtime.shared_gate",
    "read_transcripts": "transcripts",
}


def __getattr__(name: str) -> object:
    """Late, so that `doomcut --help` loads no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".rollout.{_HOMES.get(name, 'gating')}", __name__), name)
