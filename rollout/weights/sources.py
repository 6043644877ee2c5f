"""The driver's side of a weight update: whatever a trainer passes, checked and turned into a folder."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from .files import ADAPTER_CONFIG, INDEX, Adapter, Shapes, is_quantised, read_checkpoint, read_shapes

WeightSource = Mapping[str, Tensor] | torch.nn.Module | str | PathLike[str]

T = TypeVar("T")

_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


class WeightChecker:
    """Knows the model's tensors, so that weights that do not fit are refused before any worker is touched."""

    def __init__(self, model: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        shape = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=trust_remote_code)
        self._quantised = is_quantised(shape)
        with torch.device("meta"):
            skeleton: Any = AutoModelForCausalLM.from_config(shape, trust_remote_code=trust_remote_code)
        self._shapes: Shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        first = {id(tensor): name for name, tensor in skeleton.named_parameters()}
        every = skeleton.named_parameters(remove_duplicate=False)
        self._tied = {name: first[id(tensor)] for name, tensor in every if name != first[id(tensor)]}
        """The first name of each tensor that has several, by the others."""
        names = _names_with_tower(shape) if skeleton.config.model_type != shape.model_type else []
        alone = {name.replace(".language_model.", "."): name for name in names}
        self._stored = {name: stored for name, stored in alone.items() if name in self._shapes}
        """Of Qwen3.5, `skeleton` is the text model alone. TRL and vLLM know the checkpoint's own names."""
        self._plain = {stored: name for name, stored in self._stored.items()}
        self._tower = set(names) - self._plain.keys()

    def tensors(self, source: WeightSource) -> dict[str, Tensor] | None:
        """The checked tensors of a whole model that is in memory; None for a folder or an adapter."""
        if isinstance(source, str | PathLike) or hasattr(source, "peft_config"):
            return None
        state: Any = source.state_dict() if isinstance(source, torch.nn.Module) else source
        if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
            raise ValueError(
                f"weights must be a state dict, a model or a folder, not this {type(source).__name__}"
            )
        if any(".lora_A." in name for name in state):
            raise ValueError(
                "a state dict does not say how to scale LoRA; pass the PEFT model, or its saved folder"
            )
        for name, tensor in state.items():
            if hasattr(tensor, "full_tensor") or tensor.is_meta:
                raise ValueError(f"{name} is sharded or offloaded; gather the full state dict first")
        tensors = self._text_part({_unwrapped(name): tensor.detach() for name, tensor in state.items()})
        self._check({name: tuple(tensor.shape) for name, tensor in tensors.items()}, whole=True)
        self._check_ties(tensors)
        return {
            self._stored.get(name, name): tensor for name, tensor in tensors.items() if name not in self._tied
        }

    def folder(self, source: WeightSource, scratch: Path) -> tuple[Path, bool]:
        """The checked weights as a folder, written in `scratch` if need be, and whether it is an adapter."""
        tensors = self.tensors(source)
        if tensors is not None:
            _save(tensors, scratch)
            return scratch, False
        is_path = isinstance(source, str | PathLike)
        folder = Path(source).expanduser() if is_path else _save_adapter(source, scratch)
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        adapter = Adapter(folder) if is_adapter else None
        shapes = adapter.shapes() if adapter else read_shapes(str(folder))
        in_tower = shapes.keys() & self._tower
        if adapter and in_tower:
            raise ValueError(f"the workers run no vision tower; leave {min(in_tower)} out of target_modules")
        self._check(self._text_part(shapes), whole=not is_adapter)
        if not adapter and shapes.keys() & self._tied:
            read = ((self._plain.get(name, name), t) for name, t in read_checkpoint(str(folder), {}))
            self._check_ties({name: tensor for name, tensor in read if name in self._shared})
        if adapter and adapter.whole and self._quantised:
            raise ValueError(
                f"the model is quantised, so an adapter cannot replace {min(adapter.whole)}; train LoRA's "
                "factors alone, without modules_to_save or bias"
            )
        return folder, is_adapter

    def _text_part(self, named: Mapping[str, T]) -> dict[str, T]:
        return {self._plain.get(name, name): each for name, each in named.items() if name not in self._tower}

    @property
    def _shared(self) -> set[str]:
        return {*self._tied, *self._tied.values()}

    def _check_ties(self, tensors: Mapping[str, Tensor]) -> None:
        """The workers hold one tensor for both names, so they would run another model than the trainer."""
        for name, first in self._tied.items():
            kept = tensors[first]
            copy = tensors.get(name, kept)
            if copy.data_ptr() != kept.data_ptr() and not copy.to(kept).equal(kept):
                raise ValueError(
                    f"{name} differs from {first}, but the model ties them; keep them tied, or set "
                    "model.name to a checkpoint with tie_word_embeddings=false"
                )

    def _check(self, shapes: Shapes, whole: bool) -> None:
        if whole and self._quantised:
            raise ValueError(
                "the model is quantised, so it cannot take whole weights; send a LoRA adapter, or set "
                "model.name to a checkpoint that is not quantised"
            )
        problems = {"are not the model's": shapes.keys() - self._shapes.keys()}
        if whole:
            problems["are missing"] = self._shapes.keys() - self._tied.keys() - shapes.keys()
        else:
            problems["are tied to another, so an adapter cannot change them"] = shapes.keys() & self._shared
        for problem, names in problems.items():
            if names:
                raise ValueError(f"{len(names)} tensors {problem}, such as {min(names)}")
        for name, shape in shapes.items():
            if shape != self._shapes[name]:
                raise ValueError(f"{name} has the shape {shape}, and the model's has {self._shapes[name]}")


def _names_with_tower(shape: Any) -> list[str]:
    if type(shape) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return []
    with torch.device("meta"):
        return list(AutoModelForImageTextToText.from_config(shape).state_dict())


def _unwrapped(name: str) -> str:
    """Without what DDP, FSDP and torch.compile add to a name."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS).removeprefix("module.")


def _save(tensors: dict[str, Tensor], folder: Path) -> None:
    split = split_torch_state_dict_into_shards(tensors, max_shard_size="2GB")
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name].to("cpu", copy=True).contiguous() for name in names}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": split.tensor_to_filename}))


def _save_adapter(model: Any, folder: Path) -> Path:
    name = model.active_adapter
    if not isinstance(name, str):
        raise ValueError("pass a peft.PeftModel with one active adapter, or the adapter's saved folder")
    model.save_pretrained(str(folder), selected_adapters=[name], save_embedding_layers=False)
    return folder if name == "default" else folder / name
