"""The observer: a frozen, truncated copy of the model that gives hidden states where an engine cannot."""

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
            decoder.layers = decoder.layers[:depth]
            decoder.norm = torch.nn.Identity()
        # No token is wanted of it, so a sliver of the head stands in for the whole vocabulary.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight[:_HEAD_ROWS].clone())
        head.bias = None

    model = load_model(model_path, config.engine.device, config.model.dtype, cut, **config.model.loading)
    return TransformersEngine(model, config.workers.slots, SamplingConfig(), config.engine)


async def observe(observer: TransformersEngine, request: Request, generation: Generation) -> Generation:
    """Read a reply teacher-forced. The observer's own KV cache spares it the earlier turns."""
    context = request.token_ids + generation.token_ids[:-1]
    seen = await observer.generate(replace(request, token_ids=context, max_tokens=1, grammar=None, sampled=0))
    return replace(
        generation,
        activations=seen.activations,
        observer_tokens=seen.prefilled_tokens,
        observer_seconds=observer.charge(),
    )


class ObservedEngine:
    def __init__(self, engine: Engine, observer: TransformersEngine) -> None:
        self._engine = engine
        self._observer = observer

    async def generate(self, request: Request) -> Generation:
        generation = await self._engine.generate(replace(request, layers=()))
        return await observe(self._observer, request, generation) if request.layers else generation

    def release(self, episode_id: str) -> None:
        self._engine.release(episode_id)
        self._observer.release(episode_id)
