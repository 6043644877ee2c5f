"""A plain pass of transformers over what an engine sampled. It shares no code with the engines."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from ...rollout import Config
from .changes import lora_factors, lora_rank, perturbed
from .traffic import Sample

Change = Literal["none", "perturbed", "adapter"]


@dataclass(frozen=True)
class Gap:
    """How far one sample is from the plain pass."""

    logprobs: list[float]
    """Absolute differences, one for each token."""
    states: dict[int, float]
    """The relative error at each layer that was asked for; infinite if the engine gave none."""
    mistaken: dict[int, str]
    """For a layer whose activation is much nearer to another state: which."""


class Reference:
    """It waits in the host's memory, and is on the device only while it compares."""

    def __init__(self, config: Config, path: str, dtype: str) -> None:
        self._sampling = config.sampling
        self._rank = lora_rank(config)
        self._model: Any = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **config.model.loading)
        self.size: int = self._model.get_memory_footprint()

    def compare(self, samples: list[Sample], change: Change, devices: list[str]) -> list[Gap]:
        passes: dict[tuple[int, ...], tuple[list[float], np.ndarray]] = {}  # workers mostly sample alike
        gaps = []
        with self._placed(devices), torch.inference_mode(), self._changed(change) as weights:
            for sample in samples:
                prompt = sample.request.token_ids
                reply = sample.generation.token_ids
                key = (len(prompt), *prompt, *reply)
                if key not in passes:
                    passes[key] = self._pass(weights, prompt, reply)
                gaps.append(_gap(sample, *passes[key]))
        return gaps

    @contextmanager
    def _placed(self, devices: list[str]) -> Iterator[None]:
        """A model that needs tensor parallelism has its blocks dealt out, and the rest on the first GPU."""

        def bring(device: str, _module: Any, *inputs: Any) -> Any:
            return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)

        with ExitStack() as undo:
            undo.callback(self._model.to, "cpu")
            if len(devices) == 1:
                self._model.to(devices[0])
            else:
                decoder = self._model.get_decoder()
                blocks = decoder.layers
                with patch.object(decoder, "_modules", decoder._modules | {"layers": None}):
                    self._model.to(devices[0])
                places = [devices[index * len(devices) // len(blocks)] for index in range(len(blocks))]
                for part, device in [*zip(blocks, places, strict=True), (decoder.norm, devices[0])]:
                    hook = part.to(device).register_forward_pre_hook(partial(bring, device), with_kwargs=True)
                    undo.enter_context(hook)
            yield

    @contextmanager
    def _changed(self, change: Change) -> Iterator[dict[str, Tensor]]:
        def add(down: Tensor, up: Tensor, _module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return output + inputs[0] @ down.to(inputs[0]).T @ up.to(inputs[0]).T

        with ExitStack() as hooks:
            for name, pair in (lora_factors(self._model, self._rank) if change == "adapter" else {}).items():
                hooks.enter_context(
                    self._model.get_submodule(name).register_forward_hook(partial(add, *pair))
                )
            yield perturbed(self._model) if change == "perturbed" else {}

    def _pass(
        self, weights: dict[str, Tensor], prompt: list[int], reply: list[int]
    ) -> tuple[list[float], np.ndarray]:
        """The reply's log-probabilities, and the `[layers, 2, width]` states behind its last two tokens."""
        ids = torch.tensor([prompt + reply], device=self._model.device)
        sampling = self._sampling
        options = {"output_hidden_states": True, "logits_to_keep": len(reply) + 1, "use_cache": False}
        output = torch.func.functional_call(self._model, weights, (ids,), options)
        logits = kept = output.logits[0, -len(reply) - 1 : -1].float() / sampling.temperature
        if sampling.top_k:
            kept = TopKLogitsWarper(sampling.top_k)(ids, kept)  # pyright: ignore[reportArgumentType]
        if sampling.top_p < 1:
            kept = TopPLogitsWarper(sampling.top_p)(ids, kept)  # pyright: ignore[reportArgumentType]
        # Rounding may put a sampled token just outside what is kept here. It must not count as impossible.
        logprobs = logits.gather(1, ids[0, len(prompt) :, None])[:, 0] - kept.logsumexp(-1)
        states = torch.stack([layer[0, -3:-1].cpu() for layer in output.hidden_states])
        return logprobs.tolist(), states.float().numpy()


def _gap(sample: Sample, logprobs: list[float], states: np.ndarray) -> Gap:
    layers = sample.request.layers
    activations = sample.generation.activations
    differences = np.nan_to_num(np.abs(np.subtract(sample.generation.logprobs, logprobs)), nan=np.inf)
    if activations is None or activations.shape != (len(layers), states.shape[2]):
        return Gap(differences.tolist(), dict.fromkeys(layers, np.inf), {})
    errors = {}
    mistaken = {}
    for layer, activation in zip(layers, activations, strict=True):
        distances = np.linalg.norm(states - activation, axis=2) / np.linalg.norm(states[layer, 1])
        errors[layer] = float(np.nan_to_num(distances[layer, 1], nan=np.inf, posinf=np.inf))
        nearest, last = np.unravel_index(distances.argmin(), distances.shape)
        if distances.min() < errors[layer] / 2:
            mistaken[layer] = f"layer {nearest}" + ("" if last else " one token earlier")
    return Gap(differences.tolist(), errors, mistaken)
