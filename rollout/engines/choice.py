"""Which engine a worker runs. Decided on the worker, since the driver's machine may have no GPU."""

import asyncio
import logging
from importlib.util import find_spec

import torch

from ..config import Config
from ..config.policy import load_tokenizer
from .base import Engine
from .custom import make_engine
from .devices import find_device
from .hf.engine import TransformersEngine, load_model

log = logging.getLogger(__name__)


def engine_type(config: Config, device: str, has_vllm: bool) -> str:
    kind = config.engine.type
    if kind == "auto":
        kind = "vllm" if device == "cuda" and has_vllm else "transformers"
    if kind != "vllm" and (config.workers.tensor_parallel > 1 or config.engine.weight_transfer):
        lacking = "no GPU" if has_vllm else "no vLLM"
        raise ValueError(
            f"workers.tensor_parallel and engine.weight_transfer need vLLM, but a worker has {lacking}"
        )
    if kind == "vllm" and device != "cuda" and torch.cuda.is_available():
        log.warning(
            "engine.device is %s, but vLLM takes this machine's GPU, and doomcut has reserved none for it; "
            "set engine.device=cuda, or engine.type=transformers",
            device,
        )
    return kind


async def start_engine(
    config: Config, model_path: str, layers: tuple[int, ...], share: float
) -> tuple[Engine, str, str]:
    """The engine, its type and its device. `layers` are those that it may be asked for."""
    device = find_device(config.engine.device)
    kind = engine_type(config, device, find_spec("vllm") is not None)
    if kind == "custom":
        return make_engine(config, model_path), kind, device
    if kind == "vllm":
        from .vllm.engine import VllmEngine

        engine = VllmEngine(config, model_path, layers if config.engine.activations == "tap" else (), share)
        try:
            await engine.check()
        except BaseException:
            engine.close()
            raise
        return engine, kind, "cuda" if torch.cuda.is_available() else "cpu"
    model = await asyncio.to_thread(
        load_model, model_path, device, config.model.dtype, **config.model.loading
    )
    tokenizer = None if config.sampling.constrain == "none" else load_tokenizer(config, model_path)
    engine = TransformersEngine(
        model, config.workers.slots, config.sampling, config.engine, tokenizer, config.limits.context_tokens
    )
    return engine, kind, device
