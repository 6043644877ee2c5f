"""Bringing a trainer's weights to the engines."""

from .files import ADAPTER_CONFIG, INDEX, Adapter, Shapes, WeightFiles, read_shapes, read_weights

__all__ = ["ADAPTER_CONFIG", "INDEX", "Adapter", "Shapes", "WeightFiles", "read_shapes", "read_weights"]
