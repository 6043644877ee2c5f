"""## What the collector takes from TRL

The workers get the trainer's model, `temperature`, `top_p`, `top_k`, `chat_template_kwargs`,
`trust_remote_code`, `processing_class`, and the `revision` in `model_init_kwargs`. For a model that you
loaded yourself, set `model.revision` in the config. A vocabulary that is not the model's own is saved in
`output_dir`, which the workers must be able to read.

- `use_vllm`, `use_transformers_continuous_batching` and `remove_unused_columns` are turned off, with a
  notice.
- `vllm_importance_sampling_correction` is kept if `use_vllm` was set, or if the workers may run vLLM or a
  custom engine.
- `top_p`, `top_k` and doomcut's `sampling.constrain` get a warning, since the loss does not apply their
  masks. They also turn that correction off.
- `max_completion_length` only divides the loss. None becomes `limits.context_tokens`.
- Other generation options, such as `min_p` and `vllm_mode`, have no effect, and get a warning.
"""

import json
from pathlib import Path
from typing import Any

from ...config import Config
from ...config.files import ConfigSource, load_config
from ...config.policy import load_tokenizer
from .base import GRPOConfig

OWN_LOOP = "To train on your own prompts and tools, leave out doomcut=, and TRL runs the episodes."
TOKENIZER_FOLDER = "doomcut-tokenizer"


def trainers_config(source: ConfigSource, model: Any, args: GRPOConfig) -> Config:
    name = model if isinstance(model, str) else model.config.name_or_path
    config = load_config(source, [f"model.name={json.dumps(name)}"] if name else [])
    if config.model.warm_start:
        raise ValueError("model.warm_start has no use in training: the trainer's model runs the episodes")
    sampling = {"temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k or None}
    _agree("sampling", config.sampling.model_dump(exclude_defaults=True), sampling)
    loading: Any = args.model_init_kwargs or {}
    template_kwargs: Any = args.chat_template_kwargs or {}
    _agree("model.template_kwargs", config.model.template_kwargs, template_kwargs)
    revision = loading.get("revision") if isinstance(model, str) else None
    if revision:
        _agree("model", config.model.model_dump(exclude_defaults=True), {"revision": revision})
    trusted = loading.get("trust_remote_code", args.trust_remote_code)
    return _with_model(
        config.model_copy(update={"sampling": config.sampling.model_copy(update=sampling)}),
        revision=revision or config.model.revision,
        trust_remote_code=trusted or config.model.trust_remote_code,
        template_kwargs=config.model.template_kwargs | template_kwargs,
    )


def with_tokenizer(config: Config, tokenizer: Any, output_dir: str, saves: bool) -> Config:
    """Only a vocabulary that is not the model's own goes through a folder, which the workers must see."""
    try:
        own = load_tokenizer(config, config.model.name)
    except (OSError, ValueError):  # a model's folder need not hold one
        own = None
    if not own or (own.get_vocab(), own.eos_token) != (tokenizer.get_vocab(), tokenizer.eos_token):
        if config.model.tokenizer:
            raise ValueError("model.tokenizer is not the trainer's processing_class; keep only the latter")
        folder = Path(output_dir, TOKENIZER_FOLDER).resolve()
        if saves:
            tokenizer.save_pretrained(folder)
        config = _with_model(config, tokenizer=str(folder))
    if not tokenizer.chat_template or (own and own.chat_template == tokenizer.chat_template):
        return config
    if config.model.chat_template:
        raise ValueError("model.chat_template is not that of processing_class; keep only the latter")
    return _with_model(config, chat_template=tokenizer.get_chat_template())


def with_lora_rank(config: Config, model: Any) -> Config:
    """vLLM then starts with room for the model's adapter, and need not restart for it."""
    adapters = [each for each in getattr(model, "peft_config", {}).values() if each.peft_type == "LORA"]
    ranks = [rank for each in adapters for rank in (each.r, *(each.rank_pattern or {}).values())]
    rank = max([*ranks, config.engine.lora_rank or 0]) or None
    return config.model_copy(update={"engine": config.engine.model_copy(update={"lora_rank": rank})})


def check_tasks(config: Config, dataset: Any, argument: str) -> list[str]:
    """Refuse a data set whose rows are not the environment's tasks, and return any notices."""
    if isinstance(dataset, dict):
        return [notice for each in dataset.values() for notice in check_tasks(config, each, argument)]
    if dataset is None or not (first := next(iter(dataset), None)):
        return []
    unasked = "" if config.env_given else " The config has no `env`, so it would run TextCraft."
    if "task" not in first:
        problem = f"{argument} needs a column `task`, with the names of the environment's tasks."
        raise ValueError(f"{problem}{unasked} {OWN_LOOP}")
    try:
        config.env.check_tasks(dataset.unique("task") if hasattr(dataset, "unique") else [first["task"]])
    except ValueError as error:
        raise ValueError(f"{argument}: {str(error).rstrip('.')}.{unasked} {OWN_LOOP}") from None
    unused = f"The model never sees the column `prompt` of {argument}: the environment writes the prompts."
    return [f"{unused} {OWN_LOOP}"] if "prompt" in first else []


def _agree(section: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            raise ValueError(f"{section}.{key} is {value}, but GRPOConfig's is {theirs[key]}; set it there")


def _with_model(config: Config, **changes: Any) -> Config:
    return config.model_copy(update={"model": config.model.model_copy(update=changes)})
