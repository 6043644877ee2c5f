"""Linear layers in oneDNN's blocked layout. On an x86 CPU, they take a few dozen rows up to twice as fast."""

import torch
from torch import Tensor

TYPICAL_ROWS = 32
FEWEST_WEIGHTS = 100_000
"""For a smaller float32 matrix, the call costs more than the layout saves."""


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self._dtype = linear.weight.dtype
        self.pack(linear.weight)

    def pack(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(self._dtype), TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self.bias, "none", [], "")


def pack_linears(model: torch.nn.Module) -> None:
    """Replace the float32 and bfloat16 linear layers of a model that is on an x86 CPU."""
    if not (
        torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    ):
        return
    types = (
        (torch.float32, torch.bfloat16) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else (torch.float32,)
    )
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        linear = model.get_submodule(name)
        assert isinstance(linear, torch.nn.Linear)
        small = linear.weight.dtype == torch.float32 and linear.weight.numel() < FEWEST_WEIGHTS
        if linear.weight.is_cpu and linear.weight.dtype in types and not small:
            model.set_submodule(name, PackedLinear(linear))
