"""The options of `GRPOConfig` that bias the gradient under aborts, or that the collector takes over.

Each function changes `args` in place, and returns a notice for each option that it changed or that does harm.
"""

from dataclasses import fields
from typing import Any

import torch
from trl.trainer.grpo_config import GRPOConfig

from ...config import Config
from ..sampling import unreplayed

Values = dict[str, tuple[Any, str]]
"""For each option, the value that it should have, and why."""

_GROUP_STD = "a group's standard deviation depends on its aborts"
_SEQUENCE_RATIO = "a sequence's ratio depends on where it was aborted"

UNBIASED_LOSSES = ("dapo", "dr_grpo", "cispo")
"""These divide by a constant, or by a count of tokens that doomcut can replace."""

_REQUIRED: Values = {
    "multi_objective_aggregation": ("sum_then_normalize", _GROUP_STD),
    "mask_truncated_completions": (False, "nobody knows whether an aborted episode would have been cut off"),
}
_ADVISED: Values = {
    "importance_sampling_level": ("token", _SEQUENCE_RATIO),
    "top_entropy_quantile": (1.0, "the quantile depends on which tokens were generated"),
    "off_policy_mask_threshold": (None, "it filters episodes by their advantage"),
}
_REQUIRED_BY_COLLECTOR: Values = {
    "use_vllm": (False, "doomcut's workers generate; see its engine.type"),
    "use_transformers_continuous_batching": (False, "doomcut's workers generate"),
    "remove_unused_columns": (False, "the collector needs the column `task`"),
}
_IGNORED_BY_COLLECTOR = {
    "min_p": "",
    "repetition_penalty": "",
    "generation_kwargs": "",
    "cache_implementation": "",
    "ds3_gather_for_generation": "",
    "transformers_continuous_batching_config": "",
    "max_tool_calling_iterations": "; see its limits.turns",
    "vllm_structured_outputs_regex": "; see its sampling.constrain",
}


def unbias(args: GRPOConfig, trainer: Any = None) -> list[str]:
    """Make the loss unbiased under aborts. A `trainer` that has already copied the options is changed too."""
    required = dict(_REQUIRED)
    if args.use_vllm and args.vllm_importance_sampling_correction:
        required |= _ratio_by_token(args)
    notices = _set(required, args, trainer)
    advised = dict(_ADVISED)
    if args.loss_type not in UNBIASED_LOSSES:
        advised["loss_type"] = ("dapo", "it depends on the length of each episode, which aborts change")
    for name, (value, reason) in advised.items():
        if getattr(args, name) != value:
            notices.append(f"{name}={getattr(args, name)!r} biases the gradient: {reason}. Use {value!r}.")
    return notices


def sampler_ratio(args: GRPOConfig, config: Config) -> tuple[bool, list[str]]:
    """Decide whether the loss is to correct for a collector whose engine has other numerics than TRL's."""
    engine = config.engine.type
    on_gpus = torch.cuda.is_available() or bool(config.ray.address)
    may_differ = args.use_vllm or engine in ("vllm", "custom") or (engine == "auto" and on_gpus)
    if not (may_differ and args.vllm_importance_sampling_correction):
        return False, []
    if unreplayed(config.sampling):
        notice = (
            "vllm_importance_sampling_correction is turned off: the sampler leaves out tokens that the "
            "learner does not, so their ratio would be wrong."
        )
        return False, [notice]
    return True, _set(_ratio_by_token(args), args)


def adapt_to_collector(args: GRPOConfig, context_tokens: int) -> list[str]:
    """Turn off TRL's generation, name the options that it leaves without effect, and `unbias` the loss."""
    notices = _set(_REQUIRED_BY_COLLECTOR, args) + unbias(args)

    defaults = {field.name: field.default for field in fields(args)}
    if args.max_completion_length is None:
        reason = "doomcut's limits end episodes"
        notices += _set({"max_completion_length": (context_tokens, reason)}, args)
    elif args.max_completion_length != defaults["max_completion_length"]:
        notices.append("max_completion_length cuts off no episode, since doomcut's limits end them.")

    hints = dict(_IGNORED_BY_COLLECTOR)
    for name in defaults:
        if name.startswith("vllm_") and "importance_sampling" not in name:
            hints.setdefault(name, "; see its engine and workers")
    for name, hint in hints.items():
        if getattr(args, name) not in (defaults[name], {}):
            notices.append(f"{name} has no effect, since doomcut's workers generate{hint}.")
    return notices


def _ratio_by_token(args: GRPOConfig) -> Values:
    mode = args.vllm_importance_sampling_mode.replace("sequence_", "token_")
    return {"vllm_importance_sampling_mode": (mode, _SEQUENCE_RATIO)}


def _set(values: Values, args: GRPOConfig, trainer: Any = None) -> list[str]:
    notices = []
    for name, (value, reason) in values.items():
        if getattr(args, name) != value:
            notices.append(f"Setting {name}={value!r} in place of {getattr(args, name)!r}: {reason}.")
            setattr(args, name, value)
            if trainer is not None:
                setattr(trainer, name, value)
    return notices
