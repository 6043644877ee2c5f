"""What a trainer tells an agent loop, in a column of plain values."""

from functools import lru_cache
from typing import Any

from ...gating.settings import Settings
from ...runtime.actors import RayActor
from ...runtime.shared_gate import SharedGate
from ...types import Terms

actor_named = lru_cache(maxsize=4)(RayActor)


@lru_cache(maxsize=1)
def gate_named(name: str, timeout: float) -> SharedGate:
    """One for the process, so that its episodes' queries travel together."""
    return SharedGate(actor_named(name), Settings(), timeout)


def terms_of(orders: dict[str, Any]) -> Terms:
    return Terms(**orders["terms"] | {"keep": tuple(orders["terms"]["keep"])})
