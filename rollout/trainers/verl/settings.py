"""Reads doomcut's two sections of verl's config: the gate's settings, and the config of an environment."""

# pyright: reportMissingImports=false

import json
import logging
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ....envs.masking import mask_settings
from ...config import Config
from ...config.files import load_config
from ...gating.adapting import check_aim_is_training
from ...gating.settings import Settings

log = logging.getLogger(__name__)

NAME = "doomcut"
"""The name of our environments' agent loop, of the section for their config, and of a gated sync mode."""
MODE = "trainer.v1.trainer_mode"
GATE = f"trainer.v1.{NAME}"
"""The section for the gate's settings, whichever loop runs."""
KEEP_YOUR_MODE = f"To gate any mode, leave {MODE} as it was, and add +{GATE}.recall=0.9"
RESOLVED = f"{NAME}_resolved"
"""The key under which the trainer leaves the environment's whole config, as JSON, for the agent loops."""
NO_TASKS = (
    "the data set needs a column `task`, which `doomcut prepare tasks` writes; "
    f"to gate a loop of your own, remove +{NAME}"
)

_GATE_KEYS = {*Settings.model_fields, "path", "timeout", "success"}
_CONFIG_KEYS = {
    "recall": "calibration.recall",
    "delta": "calibration.delta",
    "cost": "calibration.cost",
    "mode": "gate.mode",
    "audit_probability": "gate.audit_probability",
    "timeout": "gate.timeout",
    "scorer": "probes.scorer",
    "success_at": "env.success_reward",
    "seed": "seed",
}
"""Where a config holds each of the gate's settings. The others are under `training`."""


def asks_for_gate(verl: DictConfig) -> bool:
    has_section = verl.get(NAME) is not None or OmegaConf.select(verl, GATE) is not None
    return has_section or OmegaConf.select(verl, MODE) == NAME


def check_trainer_mode(verl: DictConfig) -> None:
    """Catch a job that would run without the gate that it asks for, or in another mode than its own."""
    if asks_for_gate(verl) and not OmegaConf.select(verl, "trainer.use_v1", default=True):
        raise ValueError(
            "doomcut needs trainer.use_v1=true: verl's legacy trainer would run without the gate"
        )
    if OmegaConf.select(verl, MODE) != NAME or not HydraConfig.initialized():
        return
    for override in HydraConfig.get().overrides.task:
        key, _, mode = override.lstrip("+").partition("=")
        if key == MODE and mode not in (NAME, "sync"):
            raise ValueError(f"{MODE}={NAME} would replace your mode {mode} with sync. {KEEP_YOUR_MODE}")


def choose_mode(verl: DictConfig) -> None:
    """Spell out the mode `doomcut`, since verl compares with its own names in several places."""
    if OmegaConf.select(verl, MODE) == NAME:
        log.warning("%s=%s runs verl's synchronous trainer. %s", MODE, NAME, KEEP_YOUR_MODE)
        OmegaConf.update(verl, MODE, "sync")


def gate_settings(verl: DictConfig) -> dict[str, Any]:
    """Return what the job gives under `GATE`: a `Gate`'s settings, `path`, `timeout` and `success`."""
    settings = _plain(OmegaConf.select(verl, GATE)) or {}
    if not isinstance(settings, dict):
        raise ValueError(
            f"{GATE} holds the gate's settings; to open a saved gate, write +{GATE}.path={settings}"
        )
    if settings.get("every_tokens"):
        raise ValueError(f"{GATE}.every_tokens is not available: verl's server does not pause inside a reply")
    unknown = sorted(settings.keys() - _GATE_KEYS)
    if unknown:
        raise ValueError(f"unknown key {GATE}.{unknown[0]}; the keys are {', '.join(sorted(_GATE_KEYS))}")
    check_aim_is_training(settings.get("aim"))
    if settings.get("mode") is False:  # YAML reads a bare `off` as false
        settings["mode"] = "off"
    if settings.get("skip_below"):
        log.warning("%s.skip_below has no effect: verl's learner reads every token.", GATE)
    settings["skip_below"] = 0.0  # a skip would add variance, and save nothing
    return settings


def environment_config(verl: DictConfig, settings: dict[str, Any]) -> Config:
    """Return the config that `+doomcut` names, with the gate's `settings`, and verl's model and sampling."""
    source = _plain(verl[NAME])
    if isinstance(source, dict):
        misplaced = sorted((source.keys() & _GATE_KEYS) - Config.model_fields.keys())
        if misplaced:
            raise ValueError(f"write +{GATE}.{misplaced[0]}; +{NAME} holds a config of our own environments")

    rollout = verl.actor_rollout_ref.rollout
    model = verl.actor_rollout_ref.model
    config = _overridden(
        source,
        {
            "model.name": model.path,
            "sampling.temperature": rollout.temperature,
            "sampling.top_p": rollout.top_p,
            "sampling.top_k": rollout.top_k if rollout.top_k > 0 else None,
            "workers.count": verl.trainer.nnodes * verl.trainer.n_gpus_per_node,
        },
    )
    if not config.env_given:
        raise ValueError(
            f"+{NAME} names no env. To run one of doomcut's environments, name it, as in env.type=textcraft. "
            f"To gate verl's own tool loop, remove +{NAME}, and put the gate's settings under +{GATE}"
        )
    config = _overridden(
        config,
        {_CONFIG_KEYS.get(key, f"training.{key}"): value for key, value in settings.items() if key != "aim"},
    )
    _check_that_verl_can_run(config, verl)

    template_kwargs = _plain(verl.data.get("apply_chat_template_kwargs")) or {}
    from_verl = {
        "template_kwargs": config.model.template_kwargs | template_kwargs,
        "tokenizer": model.tokenizer_path,
        "trust_remote_code": config.model.trust_remote_code or model.trust_remote_code,
    }
    return config.model_copy(update={"model": config.model.model_copy(update=from_verl)})


@contextmanager
def secrets_masked(verl: DictConfig) -> Generator[None]:
    """For the time being, hide the keys that an environment's config may hold, as in `env.kwargs`."""
    if RESOLVED not in verl:
        yield
        return
    given = verl[NAME]
    resolved = verl[RESOLVED]
    verl[NAME] = mask_settings(OmegaConf.to_container(given) if OmegaConf.is_config(given) else given)
    verl[RESOLVED] = as_literal(json.dumps(mask_settings(json.loads(resolved))))
    try:
        yield
    finally:
        verl[NAME] = given
        verl[RESOLVED] = resolved


def as_literal(json_text: str) -> str:
    """Escape JSON so that OmegaConf does not take its "${" for an interpolation."""
    return json_text.replace("${", r"$\u007b")


def has_own_reward(verl: DictConfig) -> bool:
    """Return whether the job brings a reward function, model or manager."""
    reward = verl.reward
    has_manager = reward.reward_manager.source != "register"
    return bool(reward.custom_reward_function.path or reward.reward_model.enable or has_manager)


def _check_that_verl_can_run(config: Config, verl: DictConfig) -> None:
    rollout = verl.actor_rollout_ref.rollout
    model = verl.actor_rollout_ref.model
    unavailable = {
        "sampling.constrain": config.sampling.constrain != "none",
        "gate.every_tokens": config.gate.every_tokens,
        "training.max_staleness": config.training.max_staleness,
        "model.warm_start": config.model.warm_start,
    }
    for key, is_set in unavailable.items():
        if is_set:
            raise ValueError(f"{key} is not available under verl")
    if config.engine.activations == "observer" and OmegaConf.select(verl, MODE) != "sync":
        raise ValueError("engine.activations=observer is available only in verl's synchronous mode")
    if config.model.revision:
        raise ValueError("model.revision is not available under verl; download it, and name the folder")
    if config.model.tokenizer not in (None, model.tokenizer_path):
        raise ValueError("model.tokenizer is verl's actor_rollout_ref.model.tokenizer_path")
    if len({config.model.chat_template, model.custom_chat_template} - {None}) > 1:
        raise ValueError("model.chat_template and verl's custom_chat_template differ")
    longest = rollout.max_model_len or rollout.prompt_length + rollout.response_length
    if config.limits.context_tokens > longest:
        raise ValueError(
            f"limits.context_tokens is over the {longest} tokens that verl's data.max_prompt_length and "
            "data.max_response_length, or rollout.max_model_len, allow"
        )


def _overridden(source: Any, values: dict[str, Any]) -> Config:
    return load_config(source, [f"{key}={json.dumps(value)}" for key, value in values.items()])


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
