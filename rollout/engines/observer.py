"""Activations for an engine that cannot be tapped, from a frozen copy of the model cut off at the layer."""

from dataclasses import replace
from typing import Any

import torch

from ..config import Config, SamplingConfig
from .base import Engine, Generation, Request
from .hf.engine import TransformersEngine, load_model

_HEAD_ROWS = 8


def load_observer(config: Config, model_path: str, depth: int) -> TransformersEngine:
    def cut(model: Any) -> None:
        decoder = model.get_decoder()
        if depth < len(decoder.layers):
            decoder.layers, decoder.norm = decoder.layers[:depth], torch.nn.Identity()
        # No token is wanted of it, so a sliver of the head stands in for the whole vocabulary.
        head = model.get_output_embeddings()
        head.weight, head.bias = torch.nn.Parameter(head.weight[:_HEAD_ROWS].clone()), None

    model = load_model(model_path, config.engine.device, config.model.dtype, cut)
    return TransformersEngine(model, config.workers.slots, SamplingConfig(), config.engine)


class Watcher:
    """Reads each reply teacher-forced. Its own KV cache spares it the earlier turns."""

    def __init__(self, engine: TransformersEngine) -> None:
        self.engine = engine
        self._charged_seconds = engine.busy_seconds

    async def observe(self, request: Request, generation: Generation) -> Generation:
        context = request.token_ids + generation.token_ids[:-1]
        seen = await self.engine.generate(replace(request, token_ids=context, max_tokens=1, grammar=None))
        # A pass serves many episodes, and the first to return is charged for it. The total is exact.
        charged, self._charged_seconds = self._charged_seconds, self.engine.busy_seconds
        return replace(
            generation,
            activations=seen.activations,
            observer_tokens=seen.prefilled_tokens,
            observer_seconds=self._charged_seconds - charged,
        )


class ObservedEngine:
    def __init__(self, engine: Engine, observer: TransformersEngine) -> None:
        self._engine, self._watcher = engine, Watcher(observer)

    async def generate(self, request: Request) -> Generation:
        generation = await self._engine.generate(replace(request, layers=()))
        return await self._watcher.observe(request, generation) if request.layers else generation

    def release(self, episode_id: str) -> None:
        self._engine.release(episode_id)
        self._watcher.engine.release(episode_id)
