"""Serves a trained judge inside a worker, on an engine that batches episodes and keeps their KV caches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..config import Config, SamplingConfig
from ..engines import Request
from ..engines.hf.engine import TransformersEngine, load_model
from ..gating.types import Message
from .trained_judge import FILE, TrainedJudge


class Reading(NamedTuple):
    logit: float
    """The log-odds of failure, before calibration."""
    tokens: int
    seconds: float


def check_trained(folder: str) -> None:
    """Raise ValueError unless the folder holds a judge that `doomcut calibrate --judge` saved."""
    if not Path(folder, FILE).is_file():
        raise ValueError(
            f"the cascade's judge, {folder}, is not a folder with a {FILE}. If the folder has moved, put it "
            "back. If the cascade was made with --auditor or probes.auditor, its untrained judge is no "
            "longer supported: make a new cascade with `doomcut calibrate RUN --judge MODEL`"
        )


class Judge:
    def __init__(self, folder: str, config: Config) -> None:
        check_trained(folder)
        self._trained = TrainedJudge.load(folder)
        self._last_layer = self._trained.model.config.get_text_config().num_hidden_layers
        self._trained.model = None  # The engine loads its own copy.
        model = load_model(folder, config.engine.device, config.model.dtype, edit=_shrink_output_layer)
        self.engine = TransformersEngine(model, config.workers.slots, SamplingConfig(), config.engine)

    async def read(self, episode_id: str, messages: Sequence[Message]) -> Reading:
        """Read the episode so far. Only what was added since its last reading costs tokens."""
        request = Request(
            episode_id=episode_id,
            token_ids=self._trained.render(messages).ids,
            max_tokens=1,
            stop_tokens=frozenset(),
            seed=0,
            layers=(self._last_layer,),
        )
        seen = await self.engine.generate(request)
        assert seen.activations is not None
        logit = self._trained.answer(torch.tensor(seen.activations[0], device=self._trained.device))
        return Reading(logit=float(logit), tokens=seen.prefilled_tokens, seconds=self.engine.charge())

    def release(self, episode_id: str) -> None:
        self.engine.release(episode_id)


def _shrink_output_layer(model: Any) -> None:
    """The judge answers from its last hidden state, so the logits of a whole vocabulary would be wasted."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight[:2].clone())
    head.bias = None
