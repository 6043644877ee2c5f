"""What can be known and checked about the model before its weights are loaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...envs.cache import digest
from ..runtime.folders import sampled_digest
from . import Config
from .files import flatten


@dataclass(frozen=True)
class Policy:
    source: str
    """A model id or an absolute folder."""
    identity: str
    """Stays the same when a folder is moved, and changes with its weights."""
    depth: int
    layers: tuple[int, ...]
    """Those that a labelled collection records."""


def inspect_policy(config: Config) -> Policy:
    source, identity = locate(config.model.name, "model.name")
    shape = model_shape(source, "model.name")
    if config.probes.auditor:
        model_shape(locate(config.probes.auditor, "probes.auditor")[0], "probes.auditor")
    depth = shape.num_hidden_layers
    layers = config.probes.layers or [max(1, round(depth * quarter / 4)) for quarter in (1, 2, 3, 4)]
    if max(layers) > depth:
        raise ValueError(f"probes.layers: {config.model.name} has layers 1 to {depth}, not {max(layers)}")
    positions = getattr(shape, "max_position_embeddings", None)
    if positions and config.limits.context_tokens > positions:
        raise ValueError(f"limits.context_tokens: {config.model.name} takes at most {positions} tokens")
    return Policy(source, identity, depth, tuple(sorted(set(layers))))


def conditions(config: Config, policy: Policy) -> dict[str, Any]:
    """All that shapes the episodes, and must not change under a cascade. `env.tasks` binds `pool` alone."""
    settings = config.model_dump(mode="json")
    env, prompt = config.env, config.env.build_prompt()
    return flatten(
        {
            "model": {"name": policy.identity, "warm_start": json.dumps(settings["model"]["warm_start"])},
            "env": env.rules() | {"tasks": f"{len(env.task_names())} tasks, digest {env.task_digest()}"},
            "sampling": settings["sampling"],
            "limits": settings["limits"],
        }
    ) | {
        "env.prompt": f"text with digest {digest([prompt.messages(), prompt.reminder])}",
        "env.action_format": prompt.action_format,
        "model.template_kwargs": settings["model"]["template_kwargs"],
    }


def locate(name: str, key: str) -> tuple[str, str]:
    """A model's `source` and `identity`, as in `Policy`. Errors name the setting `key`."""
    if not (folder := Path(name).expanduser()).is_dir():
        return name, name
    paths = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    if not paths:
        raise ValueError(f"{key}: the folder {folder} holds no weights")
    return str(folder.resolve()), f"a folder with weights {sampled_digest(paths)}"


def model_shape(source: str, key: str) -> Any:
    from transformers import AutoConfig  # slow to import, and not needed to read a config

    try:
        return AutoConfig.from_pretrained(source).get_text_config()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{key}: cannot load {source}: {cause}") from None
