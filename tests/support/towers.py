"""A model whose text part transformers can load alone."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from support.models import tiny_llama


def tiny_qwen35(seed=0, ties=False):
    """Without linear attention, which neither engine can run on a CPU."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = tiny_llama(
        "qwen3_5_text",
        layer_types=["full_attention"] * 3,
        head_dim=32,
        rope_parameters=rope | {"partial_rotary_factor": 0.25},
        tie_word_embeddings=ties,
    )
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    shape = AutoConfig.for_model(
        "qwen3_5", text_config=text.config.to_dict(), vision_config=tower, tie_word_embeddings=ties
    )
    torch.manual_seed(seed)
    return AutoModelForImageTextToText.from_config(shape).eval()
