"""Bringing a trainer's weights to the engines."""

from .files import Adapter, WeightFiles, read_shapes, read_weights

__all__ = ["Adapter", "WeightFiles", "read_shapes", "read_weights"]
