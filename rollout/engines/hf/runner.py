"""One forward pass of a transformers model over a scheduled step, with the tap."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...config import SamplingConfig
from ...weights.files import Adapter, HeldBase, WeightFiles, read_checkpoint
from ..base import Request
from .attention import ATTENTION, KVCache, PackedBatch, avoid_cudnn
from .low_rank import set_adapter
from .packed_linear import PackedLinear, pack_linears
from .sampler import sample
from .scheduler import Scheduler, Sequence, Step

CPU_BAND_ROWS = 4


@dataclass(frozen=True)
class Sampled:
    sequence: Sequence
    token: int
    logprob: float
    final: bool
    activations: np.ndarray | None


class ModelRunner:
    """Takes the model over: its attention is replaced, so it is of no use to anyone else afterwards."""

    def __init__(self, model: Any, rows: int, sampling: SamplingConfig) -> None:
        self.model = model.eval()
        self.resize(rows)
        self._sampling = sampling
        self._decoder = model.get_decoder()
        if not hasattr(self._decoder, "layers") or not model.is_backend_compatible():
            raise _unsupported(model, "it does not use transformers' attention interface")
        self._device = model.device
        self._places = _places(model)
        self._base = HeldBase(model.name_or_path)
        avoid_cudnn(self._device)
        self._adopt()

    def resize(self, rows: int) -> None:
        self.kv = KVCache(rows)
        self.band_rows = CPU_BAND_ROWS if self.model.device.type == "cpu" else rows

    @torch.inference_mode()
    def load(self, files: WeightFiles) -> None:
        adapter = Adapter(Path(files.adapter)) if files.adapter else None
        with self._base.changing(files, adapter) as stale:
            if stale:
                self._copy(read_checkpoint(files.checkpoint, adapter.whole if adapter else {}))
        set_adapter(self.model, adapter.factors if adapter else {}, self._device)

    def sleep(self) -> None:
        self.kv.clear()
        self.model.to("cpu")
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self.model.to(self._device)

    @torch.inference_mode()
    def run(self, step: Step) -> list[Sampled]:
        sequences, logits, states = self._forward(step)
        if not sequences:
            return []
        matchers = [sequence.matcher for sequence in sequences]
        if any(matchers):
            from .constraints import mask

            logits = mask(logits, matchers)
        tokens, logprobs = sample(logits, [sequence.rng.random() for sequence in sequences], self._sampling)
        results = []
        for index, sequence in enumerate(sequences):
            request = sequence.request
            activations = None
            final = tokens[index] in request.stop_tokens or len(sequence.logprobs) + 1 >= request.room
            if final and request.layers:
                tapped = torch.stack([states[layer][index] for layer in request.layers])
                activations = tapped.float().cpu().numpy()
            results.append(Sampled(sequence, tokens[index], logprobs[index], final, activations))
        for result in results:  # last, so that a pass that ran out of memory can be made again
            if result.sequence.matcher:
                result.sequence.matcher.accept_token(result.token)
        return results

    def _copy(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        lacking = dict(self._places)
        first_names = {place: name for name, places in self._places.items() for place in places}
        for name, tensor in weights:
            # A tied tensor may be stored under any of its names, and the first of them decides.
            for place in self._places.get(name) or lacking.get(first_names.get(name, ""), ()):
                path, _, attribute = place.rpartition(".")
                module = self.model.get_submodule(path)
                if isinstance(module, PackedLinear) and attribute == "weight":
                    module.pack(tensor)
                else:
                    getattr(module, attribute).copy_(tensor)
            lacking.pop(first_names.get(name, ""), None)
        if lacking:
            raise ValueError(f"the checkpoint does not hold {min(lacking)} under that name")

    def _forward(self, step: Step) -> tuple[list[Sequence], Tensor, dict[int, Tensor]]:
        """The sequences that yield a token, their logits, and their hidden states by layer."""
        for copy in step.copies:
            self.kv.copy(*copy)
        device = self.model.device
        chunks = sorted(step.chunks, key=lambda chunk: chunk.end - chunk.start > 1)
        packed = PackedBatch(chunks, self.kv, self.band_rows, device)
        token_ids: list[int] = []
        last: list[int] = []
        for chunk in chunks:
            token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
            if chunk.samples:
                last.append(len(token_ids) - 1)
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        keep = torch.tensor(last, dtype=torch.long, device=device)

        states: dict[int, Tensor] = {}
        layers = {layer for sequence in sequences for layer in sequence.request.layers}
        hooks = [self._tap(layer, keep, states) for layer in layers]
        try:
            output = self.model(
                input_ids=torch.tensor([token_ids], device=device),
                position_ids=packed.positions[None],
                use_cache=False,
                logits_to_keep=keep,
                packed=packed,
            )
        finally:
            for hook in hooks:
                hook.remove()
        return sequences, output.logits[0], states

    def _tap(self, layer: int, keep: Tensor, states: dict[int, Tensor]) -> Any:
        """Hook the block whose output is `hidden_states[layer]`; for the last, that is the final norm."""

        def record(_module: Any, _inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
            states[layer] = (output[0] if isinstance(output, tuple) else output)[0, keep]

        blocks = self._decoder.layers
        module = self._decoder.norm if layer == len(blocks) else blocks[layer - 1]
        return module.register_forward_hook(record)

    @torch.inference_mode()
    def _adopt(self) -> None:
        """Switch to our attention and layers, and refuse a model that then computes something else."""
        config = self.model.config.get_text_config()
        for feature in ("attn_logit_softcapping", "attention_chunk_size"):
            if getattr(config, feature, None):
                raise _unsupported(self.model, f"it uses {feature}")
        prompt = list(range(3, 15))
        expected = self.model(torch.tensor([prompt], device=self.model.device)).logits[0, -1].float()
        self.model.set_attn_implementation(ATTENTION)
        pack_linears(self.model)
        scheduler = Scheduler(rows=1, step_tokens=len(prompt) - 1)
        scheduler.add(Request("check", prompt, 1, frozenset(), 0))
        prefill = scheduler.plan()
        self._forward(prefill)
        scheduler.computed(prefill)
        actual = self._forward(scheduler.plan())[1][0].float()
        error = float((actual - expected).norm() / expected.norm())
        if not error < (1e-3 if self.model.dtype == torch.float32 else 0.2):
            raise _unsupported(self.model, f"its cached and plain passes differ by {error:.2g}")


def _places(model: torch.nn.Module) -> dict[str, list[str]]:
    """Every name that each tensor goes by, under the first: tied weights have several."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return {tied[0]: tied for tied in names.values()}


def _unsupported(model: Any, reason: str) -> ValueError:
    return ValueError(f"the transformers engine cannot run {type(model).__name__}: {reason}")
