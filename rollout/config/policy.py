"""What can be known and checked about the model before its weights are loaded."""

import copy
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...calibration import Cascade
from ...envs import Suite
from ...envs.adapters.user_code import code_identity
from ...envs.cache import digest, sampled_digest
from .changes import CODE, changes, check_changes, check_names
from .files import flatten
from .job import Config
from .migrations import migrate_conditions
from .secrets import without_secrets

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NUMERICS = ("quantization", "kv_cache_dtype", "revision", "tokenizer", "tokenizer_revision", "hf_overrides")
"""The `engine.options` that change which model samples."""


@dataclass(frozen=True)
class Policy:
    source: str
    """A model id or an absolute folder."""
    identity: str
    """Stays the same when a folder is moved, and changes with its weights."""
    depth: int
    layers: tuple[int, ...]
    """Those that a labelled collection records."""
    revision: str | None = None
    """The commit of a model from the hub."""
    dtype: str = "float32"


def inspect_policy(config: Config) -> Policy:
    source, identity = locate(config.model.name, "model.name")
    shape = model_shape(source, "model.name", **config.model.loading)
    depth = shape.num_hidden_layers
    layers = config.probes.layers or [max(1, round(depth * quarter / 4)) for quarter in (1, 2, 3, 4)]
    if max(layers) > depth:
        raise ValueError(f"probes.layers: {config.model.name} has layers 1 to {depth}, not {max(layers)}")
    positions = getattr(shape, "max_position_embeddings", None)
    if positions and config.limits.context_tokens > positions:
        raise ValueError(f"limits.context_tokens: {config.model.name} takes at most {positions} tokens")
    return Policy(
        source=source,
        identity=identity,
        depth=depth,
        layers=tuple(sorted(set(layers))),
        revision=_commit(source, config.model.revision),
        dtype=_dtype(config, shape),
    )


def _commit(source: str, revision: str | None) -> str | None:
    from transformers.utils.hub import cached_file

    if Path(source).is_dir():
        return None
    # The hub's cache names each snapshot's folder after its commit.
    return Path(str(cached_file(source, "config.json", revision=revision))).parent.name


def _dtype(config: Config, shape: "PreTrainedConfig") -> str:
    """Predict the type that the workers will run in. A cluster that is joined is taken to have GPUs."""
    import torch

    if config.model.dtype != "auto":
        return config.model.dtype
    device = config.engine.device
    on_cuda = device == "cuda" or (device == "auto" and (config.ray.address or torch.cuda.is_available()))
    return str(shape.dtype if on_cuda and shape.dtype else "float32").removeprefix("torch.")


def conditions(config: Config, policy: Policy) -> dict[str, Any]:
    """Return all that shapes the episodes, and so must not change under a cascade or a resume.

    `env.tasks` is among them, but binds a cascade only if its promise is `pool`. Keys are hidden, so a new
    key is no change.
    """
    settings = config.model_dump(mode="json")
    model = config.model
    env = config.env
    prompt = env.build_prompt()
    sections = {
        "model": {"name": policy.identity, "warm_start": json.dumps(settings["model"]["warm_start"])},
        "env": env.rules() | {"tasks": f"{len(env.task_names())} tasks, digest {env.task_digest()}"},
        "sampling": settings["sampling"],
        "limits": {key: value for key, value in settings["limits"].items() if value is not None},
    }
    options = settings["engine"]["options"]
    found = flatten(sections) | {
        "env.prompt": f"text with digest {digest([prompt.messages(), prompt.reminder])}",
        "env.action_format": prompt.action_format,
        "model.template_kwargs": settings["model"]["template_kwargs"],
        "model.tokenizer": model.tokenizer,
        "model.chat_template": model.chat_template,
        "gate.every_tokens": config.gate.every_tokens,
        "model.renderer": model.renderer,
        "model.revision": policy.revision,
        "model.dtype": policy.dtype,
        "engine.options": {key: value for key, value in options.items() if key in _NUMERICS},
    }
    if model.tokenizer:
        found["model.tokenizer"] = _tokenizer_identity(model.tokenizer)
    if model.chat_template:
        found["model.chat_template"] = f"text with digest {digest(model.chat_template)}"
    found |= flatten(env.kinds(env.task_names()), prefix="env.")
    check_names(config.gate.allow_changes, found)
    code = _code(env)
    if code:
        found[CODE] = code
    return without_secrets(found)


def _code(env: Suite) -> dict[str, list[str]]:
    """Return digests of the code in the user's files, by setting, which comments and layout do not change."""
    code = {}
    for key in ("id", "parser", "tools", "reward"):
        named = getattr(env, key, None) or []
        references = named if isinstance(named, list) else [named]
        if any(".py:" in reference for reference in references):
            code[f"env.{key}"] = list(map(code_identity, references))
    return code


def check_conditions(cascade: Cascade, current: dict[str, Any], allowed: list[str]) -> None:
    found = changes(migrate_conditions(without_secrets(cascade.conditions)), current)
    refusal = "the cascade was calibrated under other conditions"
    check_changes(found, allowed, refusal, "calibrate a new cascade with `doomcut run`", "the cascade")


def _tokenizer_identity(name: str) -> str:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return name
    return f"a folder with files {sampled_digest(sorted(folder.glob('tokenizer*.json')))}"


def pinned(config: Config, source: str) -> str:
    """Download the commit in `model.revision`, if any, so that every later reader gets the same files."""
    if not config.model.revision or Path(source).is_dir():
        return source
    from huggingface_hub import snapshot_download

    kinds = ["*.json", "*.safetensors", "*.py", "*.jinja", "*.txt", "*.model"]
    return snapshot_download(source, revision=config.model.revision, allow_patterns=kinds)


def locate(name: str, key: str) -> tuple[str, str]:
    """Return a model's `source` and `identity`, as `Policy` defines them. Errors name the setting `key`."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return name, name
    paths = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    if not paths:
        raise ValueError(f"{key}: the folder {folder} holds no weights")
    return str(folder.resolve()), f"a folder with weights {sampled_digest(paths)}"


def model_shape(source: str, key: str, **loading: Any) -> "PreTrainedConfig":
    from transformers import AutoConfig  # slow to import, and not needed to read a config

    try:
        return AutoConfig.from_pretrained(source, **loading).get_text_config()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{key}: cannot load {source}: {cause}") from None


def load_tokenizer(config: Config, model_path: str, tokenizer: Any = None) -> Any:
    """Load the tokenizer, with the config's chat template. One that is given stands for the model's own."""
    from transformers import AutoTokenizer

    model = config.model
    if tokenizer is None:
        loading = model.loading
        if model.tokenizer:
            loading["revision"] = None  # it names a commit of the model, not of this tokenizer
        source = os.path.expanduser(model.tokenizer or model_path)
        tokenizer = AutoTokenizer.from_pretrained(source, **loading)
    if model.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = model.chat_template
    return tokenizer
