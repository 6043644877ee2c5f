"""What TRL's loss needs to stay unbiased under aborts: advantages for each token, and weighted terms."""

from typing import Any

import torch

from ...gating.scale import Scale
from ..batch import spread
from .loop import Rollouts, Tensors
from .options import UNBIASED_LOSSES


def group_size(trainer: Any) -> int:
    return trainer.num_generations if trainer.model.training else trainer.num_generations_eval


def can_skip_tokens(trainer: Any) -> bool:
    """Return whether the loss is the same without the tokens that follow an episode's last advantage."""
    return (
        trainer.loss_type in UNBIASED_LOSSES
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


def reward_divisor(trainer: Any, scale: Scale) -> float:
    """Return the constant that stands in for what `scale_rewards` divides by."""
    return {"group": scale.group_std, "batch": scale.batch_std, "none": 1.0}[trainer.scale_rewards]


def set_advantages(
    trainer: Any, rollouts: Rollouts, by_turn: list[list[float]], *, scale: Scale, own: slice
) -> None:
    """Give each token that this rank sampled its turn's advantage. `own` picks this rank's episodes."""
    tensors = rollouts.tensors
    completion_mask = tensors["completion_mask"]
    sampled = (completion_mask * tensors["tool_mask"]).bool().cpu().numpy()

    def by_token(values: list[list[float]]) -> torch.Tensor:
        # Where groups were passed over, a step stands for more episodes than the loss divides by.
        array = spread(values[own], rollouts.turn_starts, sampled) / scale.episodes
        return torch.tensor(array, dtype=torch.float32, device=completion_mask.device)

    tensors["advantages"] = by_token(by_turn)
    tensors["token_weights"] = by_token([each.turn_weights for each in rollouts.outcomes])
    tensors["num_items_in_batch"] = torch.tensor(len(by_turn) * scale.tokens, device=completion_mask.device)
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


def regularisers_of_audits(
    trainer: Any, inputs: Tensors, *, logprobs: torch.Tensor, entropies: torch.Tensor, entropy_coef: float
) -> torch.Tensor:
    """Return what to add to TRL's loss so that its KL and entropy terms count each token by its weight.

    A token of weight w stands for w tokens, and TRL's loss has counted one of them. The weights cannot go
    into TRL's mask, because that also multiplies the sampler's log-ratio.
    """
    mask = inputs["completion_mask"] * inputs["tool_mask"]
    weights = inputs["token_weights"] * mask
    accumulated = trainer.current_gradient_accumulation_steps if trainer.model.training else 1
    # This is what TRL's loss `dapo` divides a micro-batch by.
    tokens = inputs["num_items_in_batch"].clamp(min=1) / trainer.accelerator.num_processes
    if trainer.model.training:
        tokens = tokens * accumulated / trainer.args.steps_per_generation

    added = logprobs.new_zeros(())
    if trainer.beta and trainer.loss_type in UNBIASED_LOSSES:
        log_ratio = inputs["ref_per_token_logps"] - logprobs
        kl = log_ratio.exp() - log_ratio - 1
        if trainer.args.use_bias_correction_kl:
            old_logprobs = inputs.get("old_per_token_logps", logprobs.detach())
            kl = kl * (logprobs - old_logprobs).exp()
        divisor = tokens
        if trainer.loss_type == "dr_grpo":
            divisor = len(kl) * trainer.max_completion_length * accumulated
        added = added + trainer.beta * (kl * (weights - mask)).sum() / divisor
    if entropy_coef and trainer.top_entropy_quantile >= 1:
        # TRL's term is a mean over the micro-batch's own tokens, so the whole of it is replaced.
        theirs = (entropies * mask).sum() / mask.sum().clamp(min=1) / accumulated
        added = added + entropy_coef * (theirs - (entropies * weights).sum() / tokens)
    return added


def applied_entropy_coef(trainer: Any) -> float:
    """Return the weight that TRL's next loss gives the entropy. That loss may then change it."""
    if trainer.use_adaptive_entropy and trainer._last_world_entropy > trainer.args.entropy_target:
        return 0.0
    return trainer.entropy_coef
