"""A second opinion on the tap: the model's first layers, run by transformers on the CPU."""

import logging
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel
from transformers.utils import logging as transformers_logging

from ...config import Config
from ...weights.files import is_quantised

log = logging.getLogger(__name__)

MOST_PARAMETERS = 2_500_000_000
"""Enough for the lowest of the default layers of an 8B model."""
LEAST_COSINE = 0.9
"""Low, to allow for quantisation. A neighbouring layer passes it too, and is told by being nearer."""

_OTHER_MODEL = frozenset({"load_format", "hf_overrides", "revision", "hf_config_path"})
"""With these `engine.options`, vLLM may run other weights than those at the model's path."""


def reference_states(
    config: Config, model_path: str, prompt: list[int], layer: int
) -> dict[int, np.ndarray] | None:
    """Return the last token's states at `layer` and its neighbours, or None if that is not cheap."""
    if _OTHER_MODEL & config.engine.options.keys():
        return None
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # or it lists every tensor of the layers left out
    try:
        return _states(model_path, config.model.trust_remote_code, prompt, layer)
    except Exception as error:  # vLLM runs models that transformers cannot
        log.warning("The tap is not compared with transformers, which cannot run the model: %s", error)
        return None
    finally:
        transformers_logging.set_verbosity(verbosity)


def agrees(state: np.ndarray, reference: dict[int, np.ndarray], layer: int) -> bool:
    nearest = min(reference, key=lambda each: (float(np.linalg.norm(reference[each] - state)), each != layer))
    cosine = state @ reference[layer] / (np.linalg.norm(state) * np.linalg.norm(reference[layer]))
    return nearest == layer and bool(cosine > LEAST_COSINE)


def _states(model_path: str, trusted: bool, prompt: list[int], layer: int) -> dict[int, np.ndarray] | None:
    shape = AutoConfig.from_pretrained(model_path, trust_remote_code=trusted)
    text = shape.get_text_config()
    depth = text.num_hidden_layers
    text.num_hidden_layers = kept = min(layer + 1, depth)
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:kept]
    with torch.device("meta"):
        size = AutoModel.from_config(shape, trust_remote_code=trusted).num_parameters()
    if size > MOST_PARAMETERS or is_quantised(shape):
        return None
    loaded: Any = AutoModel.from_pretrained(
        model_path, config=shape, dtype="auto", trust_remote_code=trusted, output_loading_info=True
    )
    decoder = loaded[0].get_decoder()
    if loaded[1]["missing_keys"]:
        raise ValueError(f"its checkpoint lacks {min(loaded[1]['missing_keys'])}")
    if layer < depth:
        decoder.norm = torch.nn.Identity()
    with torch.inference_mode():
        states = decoder(torch.tensor([prompt]), use_cache=False, output_hidden_states=True).hidden_states
    return {each: states[each][0, -1].float().numpy() for each in range(layer - 1, kept + 1)}
