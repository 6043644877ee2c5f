"""## Loss settings

Some options of `GRPOConfig` would bias the gradient once episodes are aborted. The trainer changes or warns
of each, once, at start-up. In TRL's own loop, it does so only in abort mode.

- `scale_rewards`, `multi_objective_aggregation` and `mask_truncated_completions` are turned off. Advantages
  are then in units of the reward, so check `beta` against them.
- `loss_type="dapo"`, the default, becomes `dr_grpo`, which divides by the constant `max_completion_length`.
  Other loss types get a warning.
- A `sequence_` value of `vllm_importance_sampling_mode` becomes the matching `token_` value.
- `entropy_coef`, `use_adaptive_entropy`, `top_entropy_quantile`, `importance_sampling_level` and
  `off_policy_mask_threshold` get a warning.
- `beta` is supported. The KL term is weighted for the audits, and the learner then
  [skips no tokens](advantages.md#a-learner-that-skips).
- `max_grad_norm` gets a warning if it [clips most steps](advantages.md#clipping).
"""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl.trainer.grpo_config import GRPOConfig

Changes = dict[str, tuple[Any, str]]
"""For each option, the value that it should have, and why."""

_SET: Changes = {
    "scale_rewards": ("none", "a group's standard deviation depends on its aborts"),
    "multi_objective_aggregation": (
        "sum_then_normalize",
        "a group's standard deviation depends on its aborts",
    ),
    "mask_truncated_completions": (False, "nobody knows whether an aborted episode would have been cut off"),
}
_WARNED: Changes = {
    "loss_type": ("dr_grpo", "other losses depend on the number of tokens generated, which aborts change"),
    "importance_sampling_level": ("token", "a sequence's ratio depends on where it was aborted"),
    "top_entropy_quantile": (1.0, "the quantile depends on which tokens were generated"),
    "off_policy_mask_threshold": (None, "it filters episodes by their advantage"),
    "entropy_coef": (0.0, "the entropy term is divided by the number of tokens generated"),
    "use_adaptive_entropy": (False, "the entropy term is divided by the number of tokens generated"),
}
_TAKEN_OVER: Changes = {
    "use_vllm": (False, "doomcut's workers generate; see its engine.type"),
    "use_transformers_continuous_batching": (False, "doomcut's workers generate"),
    "remove_unused_columns": (False, "the collector needs the column `task`"),
}
_IGNORED = {
    "min_p": "",
    "repetition_penalty": "",
    "generation_kwargs": "",
    "cache_implementation": "",
    "ds3_gather_for_generation": "",
    "transformers_continuous_batching_config": "",
    "max_tool_calling_iterations": "; see its limits.turns",
    "vllm_structured_outputs_regex": "; see its sampling.constrain",
}
"""With a hint. So are the other options that start with `vllm_`, except for the importance sampling."""


def unbias(args: "GRPOConfig", *copies: object) -> list[str]:
    """Change `args` in place, and return a notice for each option that was changed or that does harm.

    The `copies` are objects that have already taken the options over as attributes, as a trainer has.
    """
    default_loss = {"loss_type": _WARNED["loss_type"]} if args.loss_type == "dapo" else {}
    notices = _change(_SET | default_loss, args, *copies)
    if args.use_vllm and args.vllm_importance_sampling_correction:
        notices += by_token(args, *copies)
    for name, (value, reason) in _WARNED.items():
        if getattr(args, name) != value:
            notices.append(f"{name}={getattr(args, name)!r} biases the gradient: {reason}. Use {value!r}.")
    return notices


def by_token(args: "GRPOConfig", *copies: object) -> list[str]:
    """Keep TRL's correction for the sampler, with a ratio for each token."""
    mode = args.vllm_importance_sampling_mode.replace("sequence_", "token_")
    change = mode, _WARNED["importance_sampling_level"][1]
    return _change({"vllm_importance_sampling_mode": change}, args, *copies)


def adapt(args: "GRPOConfig", longest: int = 8192) -> list[str]:
    """As `unbias`, for a job whose episodes come from our collector, and have at most `longest` tokens."""
    defaults, changes = {field.name: field.default for field in fields(args)}, dict(_TAKEN_OVER)
    engines = [name for name in defaults if name.startswith("vllm_") and "importance_sampling" not in name]
    ignored = [
        f"{name} has no effect, since doomcut's workers generate{hint}."
        for name, hint in (dict.fromkeys(engines, "; see its engine and workers") | _IGNORED).items()
        if getattr(args, name) not in (defaults[name], {})
    ]
    if args.max_completion_length is None:
        changes["max_completion_length"] = (
            longest,
            "the loss is divided by it, and doomcut's limits end episodes",
        )
    elif args.max_completion_length != defaults["max_completion_length"]:
        ignored.append("max_completion_length only scales the loss, since doomcut's limits end episodes.")
    return _change(changes, args) + unbias(args) + ignored


def _change(changes: Changes, args: "GRPOConfig", *copies: object) -> list[str]:
    notices = []
    for name, (value, reason) in changes.items():
        if getattr(args, name) != value:
            notices.append(f"Setting {name}={value!r} in place of {getattr(args, name)!r}: {reason}.")
            for holder in (args, *copies):
                setattr(holder, name, value)
    return notices
