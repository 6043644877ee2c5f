"""A LoRA adapter, computed beside the model's layers as PEFT computes it.

Merged into bfloat16 weights, a young adapter would be rounded away, and quantised ones could not take it.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...weights.files import Factors


class LowRank(torch.nn.Module):
    """A child of the layer that it adds to, so that it follows the model between devices."""

    def __init__(self, layer: torch.nn.Module, factors: Factors) -> None:
        super().__init__()
        self.down, self.up = (torch.nn.Buffer(factor, persistent=False) for factor in factors)
        self.hook = layer.register_forward_hook(self._add)

    def _add(self, _layer: torch.nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return (output + linear(linear(inputs[0].float(), self.down), self.up)).to(output.dtype)


def set_adapter(model: torch.nn.Module, factors: dict[str, Factors], device: torch.device) -> None:
    """Give the model this adapter, in place of any that it has."""
    layers = {name: model.get_submodule(name) for name in factors}
    for layer in list(model.modules()):
        old = getattr(layer, "low_rank", None)
        if isinstance(old, LowRank):
            old.hook.remove()
            del layer.low_rank
    for name, layer in layers.items():
        layer.low_rank = LowRank(layer, factors[name]).to(device)
