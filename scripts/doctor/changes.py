"""The changes of weights that doctor sends, defined once for the sender and for the reference."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...rollout import Config

RANK = 8

Factors = dict[str, tuple[Tensor, Tensor]]
"""LoRA's A and B, by the name of a linear layer."""


def perturbed(model: Any) -> dict[str, Tensor]:
    """The first and last blocks' matrices and the final norm, halved, which is exact in every type."""
    return {
        name: tensor.detach() / 2
        for name, tensor in model.named_parameters()
        if (tensor.ndim == 2 and _in_outer_block(model, name)) or (tensor.ndim == 1 and _block(name) is None)
    }


def lora_rank(config: Config) -> int:
    return min(RANK, config.engine.lora_rank or RANK)


def lora_factors(model: Any, rank: int) -> Factors:
    """Each adds to a layer's output half the size of its input. They are exact in bfloat16 and float16."""
    factors = {}
    for name, module in model.named_modules():
        if hasattr(module, "in_features") and _in_outer_block(model, name):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            down = torch.randn(rank, module.in_features, generator=generator) / module.in_features**0.5
            up = torch.randn(module.out_features, rank, generator=generator) / rank**0.5 / 2
            factors[name] = down.bfloat16().half().float(), up.bfloat16().half().float()
    return factors


def save_adapter(factors: Factors, folder: Path) -> Path:
    """As PEFT would, which need not be installed."""
    folder.mkdir()
    rank = max(len(down) for down, _ in factors.values())
    targets = sorted({name.rpartition(".")[2] for name in factors})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor
        for name, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def _in_outer_block(model: Any, name: str) -> bool:
    last = model.config.get_text_config().num_hidden_layers - 1
    return _block(name) in (0, last) and not re.search("vision|visual|audio", name)


def _block(name: str) -> int | None:
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None
