"""doomcut's settings inside verl's config, and the options of verl that would bias the gradient."""

import json
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from ...config import Config
from ...config.files import load_config
from ..sampling import unreplayed

NAME = "doomcut"
"""Of the agent loop, the trainer, the config's section, and the column and field that they exchange."""

_BY_TOKENS = "the realised count of tokens depends on the aborts"
_UNWEIGHTED = "verl's mask cannot give the tokens after a flag their audit weight"
_SET = {
    "algorithm.norm_adv_by_std_in_grpo": (False, "a group's standard deviation depends on its aborts"),
    "algorithm.filter_groups.enable": (False, "it selects groups by their outcomes"),
    "actor_rollout_ref.rollout.calculate_log_probs": (True, "the scorer reads them"),
    "actor_rollout_ref.rollout.agent.default_agent_loop": (NAME, "it plays the episodes"),
}
_WARNED = {
    "actor_rollout_ref.actor.use_kl_loss": (False, _UNWEIGHTED),
    "actor_rollout_ref.actor.entropy_coeff": (0, _UNWEIGHTED),
    "actor_rollout_ref.actor.policy_loss.loss_mode": ("vanilla", "other losses look at whole sequences"),
    "algorithm.rollout_correction.rollout_rs": (None, "it filters by what was generated"),
    "algorithm.rollout_correction.rollout_is_batch_normalize": (False, _BY_TOKENS),
}


def settings(verl: DictConfig) -> Config:
    """From `+doomcut=NAME_OR_PATH`, or keys under `+doomcut.`. The model and the sampling are verl's."""
    if (source := verl.get(NAME)) is None:
        raise ValueError("verl's config needs doomcut's: add +doomcut=NAME_OR_PATH")
    rollout = verl.actor_rollout_ref.rollout
    theirs = {
        "model.name": verl.actor_rollout_ref.model.path,
        "sampling.temperature": rollout.temperature,
        "sampling.top_p": rollout.top_p,
        "sampling.top_k": rollout.top_k if rollout.top_k > 0 else None,
        "workers.count": verl.trainer.nnodes * verl.trainer.n_gpus_per_node,
    }
    given: Any = source if isinstance(source, str) else OmegaConf.to_container(source, resolve=True)
    config = load_config(given, [f"{key}={json.dumps(value)}" for key, value in theirs.items()])
    longest = rollout.max_model_len or rollout.prompt_length + rollout.response_length
    observed = config.engine.activations == "observer"
    refusals = {
        "sampling.constrain is not available under verl": config.sampling.constrain != "none",
        "model.warm_start has no use in training": config.model.warm_start,
        "training.max_staleness is not available under verl": config.training.max_staleness,
        f"limits.context_tokens is over the {longest} tokens that verl's data.max_prompt_length and "
        "data.max_response_length, or rollout.max_model_len, allow": config.limits.context_tokens > longest,
        "verl's server cannot be tapped, so a probe needs engine.activations=observer": not observed
        and config.probes.scorer in ("probe", "both"),
    }
    for message, refused in refusals.items():
        if refused:
            raise ValueError(message)
    return config


def adapt(verl: DictConfig, config: Config) -> list[str]:
    """Change verl's config in place, and return a notice for each option that was set or does harm."""
    if verl.algorithm.adv_estimator not in ("gae", "grpo", "rloo"):
        raise ValueError(
            f"algorithm.adv_estimator must be gae, grpo or rloo, not {verl.algorithm.adv_estimator}"
        )
    if verl.algorithm.use_kl_in_reward:
        raise ValueError("algorithm.use_kl_in_reward cannot be corrected for aborts; turn it off")
    changes: dict[str, tuple[object, str]] = dict(_SET)
    for role in ("actor_rollout_ref.actor", "critic"):
        mode, scale = (
            OmegaConf.select(verl, f"{role}.{key}") for key in ("loss_agg_mode", "loss_scale_factor")
        )
        if mode not in ("token-sum", "seq-mean-token-sum"):
            changes[f"{role}.loss_agg_mode"] = "seq-mean-token-sum-norm", _BY_TOKENS
            changes[f"{role}.loss_scale_factor"] = scale or verl.data.max_response_length, _BY_TOKENS
    notices = ["Advantages are not whitened: the batch's spread depends on its aborts."]
    notices *= verl.algorithm.adv_estimator == "gae"
    with open_dict(verl):
        for key, (value, reason) in changes.items():
            if (before := OmegaConf.select(verl, key)) != value:
                notices.append(f"Setting {key}={value} in place of {before}: {reason}.")
                OmegaConf.update(verl, key, value)
        verl.trainer.v1.trainer_mode = "sync"  # verl compares with this name in several places
    for key, (value, reason) in _WARNED.items():
        if (given := OmegaConf.select(verl, key, default=value)) != value:
            notices.append(f"{key}={given} biases the gradient: {reason}.")
    return notices + unreplayed(config.sampling)
