"""Reading weights from safetensors files, with a LoRA adapter merged in on the way."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file

ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"

Shapes = dict[str, tuple[int, ...]]

_UNMERGEABLE = (
    "use_dora",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)


@dataclass(frozen=True)
class WeightFiles:
    checkpoint: str
    """A folder or a model id."""
    adapter: str | None = None


def read_weights(files: WeightFiles) -> Iterator[tuple[str, Tensor]]:
    """Every tensor by its name in the checkpoint, one at a time."""
    adapter = Adapter(Path(files.adapter)) if files.adapter else None
    for path in _shards(files.checkpoint):
        with safe_open(path, "pt") as shard:
            for name in shard.offset_keys():
                tensor = shard.get_tensor(name)
                yield name, adapter.merged(name, tensor) if adapter else tensor


def read_shapes(checkpoint: str) -> Shapes:
    shapes: Shapes = {}
    for path in _shards(checkpoint):
        try:
            with safe_open(path, "pt") as shard:
                shapes |= {name: tuple(shard.get_slice(name).get_shape()) for name in shard.offset_keys()}
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    return shapes


def _shards(checkpoint: str) -> list[str]:
    def find(name: str) -> str | None:
        try:
            return cached_file(checkpoint, name)
        except OSError:
            return None

    if single := find("model.safetensors"):
        return [single]
    if not (index := find(INDEX)):
        raise ValueError(f"{checkpoint} holds neither model.safetensors nor {INDEX}")
    paths = {name: find(name) for name in json.loads(Path(index).read_bytes())["weight_map"].values()}
    if lost := [name for name, path in paths.items() if not path]:
        raise ValueError(f"{checkpoint} lacks {lost[0]}, which its index names")
    return sorted(path for path in paths.values() if path)


class Adapter:
    """A LoRA adapter as PEFT saves it."""

    def __init__(self, folder: Path) -> None:
        try:
            self._settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
            stored = load_file(folder / "adapter_model.safetensors")
        except (SafetensorError, OSError, ValueError) as error:
            raise ValueError(f"cannot read the adapter in {folder}: {error}") from None
        if (kind := self._settings.get("peft_type")) != "LORA":
            raise ValueError(f"{folder} holds an adapter of type {kind}, not LORA")
        if features := [name for name in _UNMERGEABLE if self._settings.get(name)]:
            raise ValueError(f"the adapter uses {features[0]}; merge it yourself, and pass the whole model")
        self._whole = {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
            for name, tensor in stored.items()
        }
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        for down in [name for name in self._whole if name.endswith(".lora_A.weight")]:
            module = down.removesuffix(".lora_A.weight")
            if (up := f"{module}.lora_B.weight") in self._whole:
                self._factors[f"{module}.weight"] = self._whole.pop(up), self._whole.pop(down)

    def shapes(self) -> Shapes:
        """Of the weights that it changes."""
        products = {name: (up.shape[0], down.shape[1]) for name, (up, down) in self._factors.items()}
        return {name: tuple(tensor.shape) for name, tensor in self._whole.items()} | products

    def merged(self, name: str, weight: Tensor) -> Tensor:
        weight = self._whole.get(name, weight)
        if name not in self._factors:
            return weight
        up, down = self._factors[name]
        patterns, rank = self._settings.get("alpha_pattern") or {}, down.shape[0]
        matches = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})\.weight", name))
        scale = next(matches, self._settings["lora_alpha"]) / (
            rank**0.5 if self._settings.get("use_rslora") else rank
        )
        return weight.float().addmm(up.float(), down.float(), alpha=scale)
