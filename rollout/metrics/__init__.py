"""What a collection counts, and where that is logged."""

from .meter import Meter, Metrics

__all__ = ["Meter", "Metrics"]
