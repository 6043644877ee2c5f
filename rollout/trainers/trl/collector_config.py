"""The collector's config under TRL: it takes the trainer's model, tokenizer and sampling settings."""

import json
from pathlib import Path
from typing import Any

from trl.trainer.grpo_config import GRPOConfig

from ...config import Config
from ...config.files import ConfigSource, load_config
from ...config.policy import load_tokenizer
from .loop import Rows
from .loss import can_skip_tokens

USE_OWN_LOOP = "To train on your own prompts and tools, leave out doomcut=, and TRL runs the episodes."
TOKENIZER_FOLDER = "doomcut-tokenizer"


def config_from_args(source: ConfigSource, model: Any, args: GRPOConfig) -> Config:
    """Load the user's config with the trainer's settings. A setting that contradicts them is an error."""
    name = model if isinstance(model, str) else model.config.name_or_path
    config = load_config(source, [f"model.name={json.dumps(name)}"] if name else [])
    if config.model.warm_start:
        raise ValueError("model.warm_start has no use in training: the trainer's model runs the episodes")

    sampling = {"temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k or None}
    _check_agreement("sampling", config.sampling.model_dump(exclude_defaults=True), sampling)
    config = _changed(config, "sampling", **sampling)

    template_kwargs: Any = args.chat_template_kwargs or {}
    _check_agreement("model.template_kwargs", config.model.template_kwargs, template_kwargs)
    config = _changed(config, "model", template_kwargs=config.model.template_kwargs | template_kwargs)

    loading: Any = args.model_init_kwargs or {}
    if isinstance(model, str) and loading.get("revision"):  # TRL ignores it for a model that is loaded
        revision = {"revision": loading["revision"]}
        _check_agreement("model", config.model.model_dump(exclude_defaults=True), revision)
        config = _changed(config, "model", **revision)
    if loading.get("trust_remote_code", args.trust_remote_code):
        config = _changed(config, "model", trust_remote_code=True)
    return config


def config_from_trainer(config: Config, trainer: Any, *, tokenizer_given: bool) -> Config:
    """Add what is known only once TRL has loaded the model."""
    if tokenizer_given:
        config = _with_tokenizer(config, trainer)
    if not can_skip_tokens(trainer):
        # Skipping small advantages adds noise, which pays only if the learner leaves those tokens out.
        config = _changed(config, "training", skip_below=0.0)

    # vLLM must start with room for the adapter, or it would restart for it.
    ranks = [config.engine.lora_rank or 0]
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        if adapter.peft_type == "LORA":
            ranks.append(adapter.r)
            ranks.extend((adapter.rank_pattern or {}).values())
    return _changed(config, "engine", lora_rank=max(ranks) or None)


def _with_tokenizer(config: Config, trainer: Any) -> Config:
    given = trainer._tokenizer
    try:
        own = load_tokenizer(config, config.model.name)
    except (OSError, ValueError):  # a model's folder need not hold one
        own = None

    # Only a vocabulary that is not the model's own goes through a folder, since the workers must see that.
    if own is None or own.get_vocab() != given.get_vocab() or own.eos_token != given.eos_token:
        if config.model.tokenizer:
            raise ValueError("model.tokenizer is not the trainer's processing_class; keep only the latter")
        folder = Path(trainer.args.output_dir or ".", TOKENIZER_FOLDER).resolve()
        if trainer.accelerator.is_main_process:
            given.save_pretrained(folder)
        config = _changed(config, "model", tokenizer=str(folder))

    if given.chat_template and (own is None or own.chat_template != given.chat_template):
        if config.model.chat_template:
            raise ValueError("model.chat_template is not that of processing_class; keep only the latter")
        config = _changed(config, "model", chat_template=given.get_chat_template())
    return config


def check_tasks(config: Config, dataset: Any, argument: str) -> list[str]:
    """Refuse a data set whose rows are not the environment's tasks, and return any notices."""
    if isinstance(dataset, dict):
        return [notice for each in dataset.values() for notice in check_tasks(config, each, argument)]
    if dataset is None:
        return []
    first = next(iter(dataset), None)
    if not first:
        return []
    hint = USE_OWN_LOOP
    if not config.env_given:
        hint = f"The config has no `env`, so it would run TextCraft. {hint}"
    if "task" not in first:
        raise ValueError(
            f"{argument} needs a column `task`, with the names of the environment's tasks. {hint}"
        )
    tasks = dataset.unique("task") if hasattr(dataset, "unique") else [first["task"]]  # a stream has none
    try:
        config.env.check_tasks(tasks)
    except ValueError as error:
        raise ValueError(f"{argument}: {str(error).rstrip('.')}. {hint}") from None
    if "prompt" not in first:
        return []
    unused = f"The model never sees the column `prompt` of {argument}: the environment writes the prompts."
    return [f"{unused} {USE_OWN_LOOP}"]


def group_tasks(rows: Rows, size: int) -> list[str]:
    """Return the task of each group, from rows that TRL has repeated `size` times."""
    if any("task" not in row for row in rows):  # a data set that was first given to `evaluate`
        raise ValueError(f"each row needs a column `task`, naming a task of the environment. {USE_OWN_LOOP}")
    tasks = [row["task"] for row in rows]
    if tasks != [task for task in tasks[::size] for _ in range(size)]:
        raise ValueError(f"the batch's {len(tasks)} rows do not make whole groups of {size}")
    return tasks[::size]


def _check_agreement(section: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            raise ValueError(f"{section}.{key} is {value}, but GRPOConfig's is {theirs[key]}; set it there")


def _changed(config: Config, section: str, **changes: Any) -> Config:
    changed = getattr(config, section).model_copy(update=changes)
    return config.model_copy(update={section: changed})
