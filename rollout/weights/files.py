"""Reading weights from safetensors files: checkpoints, and LoRA adapters."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils.hub import cached_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
INDEX = "model.safetensors.index.json"

Shapes = dict[str, tuple[int, ...]]

_UNSUPPORTED = (
    "use_dora",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""Values of `init_lora_weights` under which the trainer's frozen weights are not the starting model's."""


@dataclass(frozen=True)
class WeightFiles:
    """The argument of `load_weights`."""

    checkpoint: str
    """A folder of safetensors files, or a model id. With an adapter, it is the starting model."""
    adapter: str | None = None
    """The folder of a PEFT LoRA adapter, if there is one."""


class Factors(NamedTuple):
    """LoRA's two matrices for one layer, in float32. The layer's weight changes by `up @ down`."""

    down: Tensor
    up: Tensor


def read_weights(files: WeightFiles) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor by its name in the checkpoint, with any adapter merged in, in float32.

    Merging is slow, and a cast to 16 bits rounds small changes away, so serve an adapter unmerged if you can.
    """
    if not files.adapter:
        return read_checkpoint(files.checkpoint, {})
    adapter = Adapter(Path(files.adapter))
    _check_holds(files.checkpoint, adapter.shapes())
    return ((name, adapter.merged(name, tensor)) for name, tensor in read_checkpoint(files.checkpoint, {}))


def read_checkpoint(checkpoint: str, replaced: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's tensors, with some `replaced`. Any error is raised before the first one."""
    paths = _shards(checkpoint)
    _check_holds(checkpoint, {name: tuple(tensor.shape) for name, tensor in replaced.items()})

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for path in paths:
            with safe_open(path, "pt") as shard:
                for name in shard.offset_keys():
                    yield name, replaced[name] if name in replaced else shard.get_tensor(name)

    return tensors()


def is_quantised(shape: Any) -> bool:
    """Whether a checkpoint is, by its transformers config."""
    return any(getattr(each, "quantization_config", None) for each in (shape, shape.get_text_config()))


def _check_holds(checkpoint: str, changed: Shapes) -> None:
    held = read_shapes(checkpoint) if changed else {}
    for name, shape in changed.items():
        if held.get(name) != shape:
            raise ValueError(
                f"the adapter changes {name}, which {checkpoint} stores quantised or under another name"
            )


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

    single = find("model.safetensors")
    if single:
        return [single]
    index = find(INDEX)
    if not index:
        raise ValueError(f"{checkpoint} holds neither model.safetensors nor {INDEX}")
    paths = {name: find(name) for name in json.loads(Path(index).read_bytes())["weight_map"].values()}
    for name, path in paths.items():
        if not path:
            raise ValueError(f"{checkpoint} lacks {name}, which its index names")
    return sorted(path for path in paths.values() if path)


class Adapter:
    """A LoRA adapter as PEFT saves it."""

    def __init__(self, folder: Path) -> None:
        try:
            self._settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
            stored = load_file(folder / ADAPTER_WEIGHTS)
        except (SafetensorError, OSError, ValueError) as error:
            raise ValueError(f"cannot read the adapter in {folder}: {error}") from None
        kind = self._settings.get("peft_type")
        if kind != "LORA":
            raise ValueError(f"{folder} holds an adapter of type {kind}, not LORA")
        features = [name for name in _UNSUPPORTED if self._settings.get(name)]
        start = str(self._settings.get("init_lora_weights")).lower()
        if start.startswith(_CHANGES_THE_BASE):
            features.append(f"init_lora_weights={start}, which changes the frozen weights")
        if features:
            raise ValueError(f"the adapter uses {features[0]}; merge it yourself, and pass the whole model")
        if not stored:
            raise ValueError(f"the adapter in {folder} holds no tensors, so it would change nothing")
        self.whole = {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
            for name, tensor in stored.items()
        }
        """Tensors that take the place of the model's, such as those of `modules_to_save`."""
        self.factors: dict[str, Factors] = {}
        """By the layer's name, already scaled."""
        for name in [name for name in self.whole if name.endswith(".lora_A.weight")]:
            layer = name.removesuffix(".lora_A.weight")
            other = f"{layer}.lora_B.weight"
            if other in self.whole:
                down = self.whole.pop(name).float()
                up = self.whole.pop(other).float()
                if down.ndim != 2 or up.shape[1:] != down.shape[:1] or not len(down):
                    raise ValueError(f"the factors of {layer} are sharded, or not those of a linear layer")
                self.factors[layer] = Factors(down, up * self._scale(layer, len(down)))

    @property
    def rank(self) -> int:
        """The highest of any layer."""
        return max((len(factors.down) for factors in self.factors.values()), default=0)

    def shapes(self) -> Shapes:
        """Return the shapes of the weights that the adapter changes."""
        products = {f"{name}.weight": (len(up), down.shape[1]) for name, (down, up) in self.factors.items()}
        return {name: tuple(tensor.shape) for name, tensor in self.whole.items()} | products

    def merged(self, name: str, weight: Tensor) -> Tensor:
        weight = self.whole.get(name, weight)
        factors = self.factors.get(name.removesuffix(".weight"))
        if not factors:
            return weight
        if weight.element_size() < 2 or not weight.is_floating_point():
            raise ValueError(f"an adapter cannot be merged into {name}, which is quantised")
        return weight.float().addmm(factors.up, factors.down)

    def _scale(self, layer: str, rank: int) -> float:
        patterns = self._settings.get("alpha_pattern") or {}
        matches = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer))
        alpha = next(matches, self._settings["lora_alpha"])
        return alpha / (rank**0.5 if self._settings.get("use_rslora") else rank)


def write_adapter(factors: Mapping[str, Factors], folder: Path) -> None:
    """Save factors that are already scaled, in PEFT's format. PEFT need not be installed."""
    tensors = {}
    for layer, (down, up) in factors.items():
        tensors[f"base_model.model.{layer}.lora_A.weight"] = down.contiguous()
        tensors[f"base_model.model.{layer}.lora_B.weight"] = up.contiguous()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    rank = max(len(each.down) for each in factors.values())
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(factors)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))


class HeldBase:
    """Which checkpoint an engine holds unchanged, so that an adapter is swapped without reading it again."""

    def __init__(self, checkpoint: str | None) -> None:
        self.checkpoint = checkpoint

    @contextmanager
    def changing(self, files: WeightFiles, adapter: Adapter | None) -> Iterator[bool]:
        """Yields whether the checkpoint must be read. Without an adapter, its files may well be new."""
        plain = files.checkpoint if adapter and not adapter.whole else None
        stale = plain is None or plain != self.checkpoint
        if stale:
            self.checkpoint = None
        yield stale
        self.checkpoint = plain
