"""The options of TRL's `GRPOConfig` that would bias the gradient, or that doomcut takes over."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trl.trainer.grpo_config import GRPOConfig

_SET = {
    "scale_rewards": ("none", "a group's standard deviation depends on its aborts"),
    "multi_objective_aggregation": ("sum_then_normalize", "a group's spread depends on its aborts"),
    "mask_truncated_completions": (False, "an episode need not end on an end token"),
    "use_vllm": (False, "doomcut's workers generate; see its engine.type"),
    "use_transformers_continuous_batching": (False, "doomcut's workers generate"),
}
_WARNED = {
    "loss_type": ("dr_grpo", "it depends on the realised count of tokens, which aborts change"),
    "importance_sampling_level": ("token", "a sequence's ratio depends on where it was aborted"),
    "top_entropy_quantile": (1.0, "the quantile depends on which tokens were generated"),
    "off_policy_mask_threshold": (None, "it filters episodes by their advantage"),
    "entropy_coef": (0.0, "the entropy term is divided by the realised count of tokens"),
    "use_adaptive_entropy": (False, "the entropy term is divided by the realised count of tokens"),
}
_IGNORED = {"min_p": None, "repetition_penalty": 1.0, "generation_kwargs": None, "chat_template_kwargs": None}


def adapt(args: "GRPOConfig") -> list[str]:
    """Change `args` in place, and return a notice for each option that was changed or that does harm."""
    notices, changes = [], dict(_SET)
    if args.loss_type == "dapo":  # TRL's default
        changes["loss_type"] = _WARNED["loss_type"]
    for name, (value, reason) in changes.items():
        if getattr(args, name) != value:
            notices.append(f"Setting {name}={value!r} in place of {getattr(args, name)!r}: {reason}.")
            setattr(args, name, value)
    for name, (value, reason) in _WARNED.items():
        if getattr(args, name) != value:
            notices.append(f"{name}={getattr(args, name)!r} biases the gradient: {reason}. Use {value!r}.")
    ignored = [name for name, default in _IGNORED.items() if getattr(args, name) not in (default, {})]
    return notices + [f"{name} has no effect, since doomcut's workers generate." for name in ignored]
