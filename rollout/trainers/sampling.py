"""Sampling settings that a trainer does not replay when it computes log-probabilities."""

from ..config import SamplingConfig


def unreplayed(sampling: SamplingConfig) -> list[str]:
    """Return a notice for each setting that masks tokens in the sampler and not in the loss."""
    masks = {"constrain": "none", "top_p": 1.0, "top_k": None}
    return [
        f"sampling.{name}={getattr(sampling, name)} biases the gradient: the loss does not apply its mask."
        for name, neutral in masks.items()
        if getattr(sampling, name) != neutral
    ]
