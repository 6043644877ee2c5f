"""What TRL's loss needs to stay unbiased under aborts: advantages for each token, and a weighted KL term."""

from typing import Any

import torch

from ..batch import spread
from .loop import Rollouts, Tensors


def group_size(trainer: Any) -> int:
    return trainer.num_generations if trainer.model.training else trainer.num_generations_eval


def can_skip_tokens(trainer: Any) -> bool:
    """Return whether the loss is the same without the tokens that follow an episode's last advantage."""
    return (
        trainer.loss_type == "dr_grpo"
        and trainer.importance_sampling_level == "token"
        # These filters look at every token of an episode.
        and trainer.top_entropy_quantile >= 1
        and trainer.off_policy_mask_threshold is None
        # These terms have a gradient where the advantage is 0.
        and not trainer.beta
        and not trainer.entropy_coef
        and not trainer.use_adaptive_entropy
        and not trainer.aux_loss_enabled
        # An image's tokens must stay in line with its pixels.
        and not trainer._is_vlm
    )


def set_advantages(trainer: Any, rollouts: Rollouts, by_turn: list[list[float]], *, own: slice) -> None:
    """Give each token that this rank sampled its turn's advantage. `own` picks this rank's episodes."""
    tensors = rollouts.tensors
    completion_mask = tensors["completion_mask"]
    sampled = (completion_mask * tensors["tool_mask"]).bool().cpu().numpy()

    def by_token(values: list[list[float]]) -> torch.Tensor:
        array = spread(values[own], rollouts.turn_starts, sampled)
        return torch.tensor(array, dtype=torch.float32, device=completion_mask.device)

    tensors["advantages"] = by_token(by_turn)
    if trainer.beta:
        tensors["kl_weights"] = by_token([each.turn_weights for each in rollouts.outcomes]).clamp(min=1)
    if trainer.model.training and can_skip_tokens(trainer):
        # TRL sorts the rows by this mask and trims what it hides, so the model never reads those tokens.
        has_advantage = tensors["advantages"] != 0
        needed = has_advantage.flip(1).cumsum(1).flip(1) > 0
        needed[:, 0] = True  # for a rank without a token, TRL would log the sampler's ratio as 0
        tensors["completion_mask"] = completion_mask * needed
    if "old_per_token_logps" in tensors:
        # TRL takes the ratio to these at every token, and masks it only afterwards. At a low temperature it
        # overflows for a token that is hidden or was not sampled, and infinity times 0 is NaN.
        counted = (tensors["completion_mask"] * tensors["tool_mask"]).bool()
        tensors["old_per_token_logps"] = tensors["old_per_token_logps"].where(counted, 0.0)


def aborted_kl(trainer: Any, inputs: Tensors, logprobs: torch.Tensor) -> torch.Tensor:
    """Estimate the KL term of the tokens that aborts prevented, from the tokens of the audits.

    A token of weight w stands for w tokens, and TRL's loss has counted one of them. The weights cannot go
    into TRL's mask, because that also multiplies the sampler's log-ratio.
    """
    log_ratio = inputs["ref_per_token_logps"] - logprobs
    kl = log_ratio.exp() - log_ratio - 1
    if trainer.args.use_bias_correction_kl:
        old_logprobs = inputs.get("old_per_token_logps", logprobs.detach())
        kl = kl * (logprobs - old_logprobs).exp()
    uncounted = (inputs["kl_weights"] - 1) * inputs["completion_mask"] * inputs["tool_mask"]

    divisor = len(kl) * trainer.max_completion_length  # as in TRL's dr_grpo
    if trainer.model.training:
        divisor *= trainer.current_gradient_accumulation_steps
    return trainer.beta * (kl * uncounted).sum() / divisor
