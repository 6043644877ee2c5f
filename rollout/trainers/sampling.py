"""Sampling settings that a trainer does not replay when it computes log-probabilities."""

from ..config import SamplingConfig


def unreplayed(sampling: SamplingConfig) -> list[str]:
    """A notice for each."""
    masks = {"constrain": "none", "top_p": 1.0, "top_k": None}
    return [
        f"sampling.{name}={getattr(sampling, name)} biases the gradient: the loss does not apply its mask."
        for name, neutral in masks.items()
        if getattr(sampling, name) != neutral
    ]
