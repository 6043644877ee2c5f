"""The changes of weights that doctor sends, defined once for the sender and for the reference."""

import re
import zlib
from typing import Any

import torch
from torch import Tensor

from ...rollout import Config
from ...rollout.weights.files import Factors

RANK = 8


def perturbed(model: Any) -> dict[str, Tensor]:
    """The first and last blocks' matrices and the final norm, halved, which is exact in every type."""
    return {
        name: tensor.detach() / 2
        for name, tensor in model.named_parameters()
        if (tensor.ndim == 2 and _in_outer_block(model, name)) or (tensor.ndim == 1 and _block(name) is None)
    }


def lora_rank(config: Config) -> int:
    return min(RANK, config.engine.lora_rank or RANK)


def lora_factors(model: Any, rank: int) -> dict[str, Factors]:
    """Draw factors, by layer, that add half the input's size to the output. They are exact in 16 bits."""
    factors = {}
    for name, module in model.named_modules():
        if hasattr(module, "in_features") and _in_outer_block(model, name):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            down = torch.randn(rank, module.in_features, generator=generator) / module.in_features**0.5
            up = torch.randn(module.out_features, rank, generator=generator) / rank**0.5 / 2
            factors[name] = Factors(down.bfloat16().half().float(), up.bfloat16().half().float())
    return factors


def _in_outer_block(model: Any, name: str) -> bool:
    last = model.config.get_text_config().num_hidden_layers - 1
    return _block(name) in (0, last) and not re.search("vision|visual|audio", name)


def _block(name: str) -> int | None:
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None
