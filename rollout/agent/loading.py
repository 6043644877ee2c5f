"""Makes the `Chat` that a config asks for."""

from typing import Any

from ...envs import ToolSuite
from ..config import Config
from ..config.policy import load_tokenizer
from .chat import Chat
from .tool_chat import ToolChat


def load_chat(config: Config, model_path: str, tokenizer: Any = None) -> Chat:
    """Load the model's chat format. A `tokenizer` that is given stands for the model's own."""
    eos_tokens = _eos_tokens(config, model_path)
    tokenizer = load_tokenizer(config, model_path, tokenizer)
    if isinstance(config.env, ToolSuite):
        return ToolChat(tokenizer, config.env, config.model, eos_tokens)
    return Chat(tokenizer, config.env.build_prompt(), config.model.template_kwargs, eos_tokens)


def _eos_tokens(config: Config, model_path: str) -> frozenset[int]:
    from transformers import AutoConfig, GenerationConfig  # slow to import

    try:
        generation = GenerationConfig.from_pretrained(model_path, revision=config.model.revision or "main")
    except OSError:  # generation_config.json is optional
        shape = AutoConfig.from_pretrained(model_path, **config.model.loading)
        generation = GenerationConfig.from_model_config(shape)
    eos: Any = generation.eos_token_id
    if isinstance(eos, int):
        return frozenset([eos])
    return frozenset(eos or ())
