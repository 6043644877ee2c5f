"""verl's policy and value losses, with the audits' weights, and a count of tokens that aborts do not change.

A token after a flag stands for the tokens of the episodes that were aborted there. The advantages hold that
weight already. The KL, entropy and value terms need it too, and verl's own losses cast their mask to bool.
"""

# pyright: reportMissingImports=false

from dataclasses import dataclass
from typing import Any

import torch
from verl.trainer.ppo.core_algos import agg_loss, compute_value_loss, kl_penalty
from verl.utils.metric import Metric
from verl.utils.tensordict_utils import assign_non_tensor_data
from verl.workers.utils.losses import ppo_loss, value_loss
from verl.workers.utils.padding import no_padding_2_padding

WEIGHTS = "doomcut_weights"
"""The field of a step's rows that holds how many tokens of a step without the gate each one stands for."""
EPISODE_TOKENS = "doomcut_episode_tokens"
"""The key in a batch's `extra_info` that holds the mean tokens of an episode without the gate."""


@dataclass(frozen=True)
class WeightedPolicyLoss:
    """It is sent to the actor's workers."""

    config: Any
    """verl's `ActorConfig`."""

    def __call__(self, model_output: Any, data: Any, dp_group: Any = None) -> tuple[torch.Tensor, Any]:
        config = self.config
        data = _with_usual_tokens(data)
        loss, metrics = ppo_loss(config, model_output, data, dp_group)
        padded = data.select("response_mask", WEIGHTS).to_padded_tensor()

        def uncounted(term: torch.Tensor, key: str) -> torch.Tensor:
            """verl has counted each token once. Return the rest, and add it to the term's metric."""
            rest = agg_loss(
                loss_mat=term * (padded[WEIGHTS] - 1),
                loss_mask=padded["response_mask"].to(bool),
                loss_agg_mode=config.loss_agg_mode,
                **config.global_batch_info,
            )
            counted = metrics[key]
            metrics[key] = Metric(value=counted.aggregate() + rest.item(), aggregation=counted.aggregation)
            return rest

        if model_output.get("entropy") is not None:
            entropy = no_padding_2_padding(model_output["entropy"], data)
            loss = loss - config.entropy_coeff * uncounted(entropy, "actor/entropy_loss")
        if config.use_kl_loss:
            kl = kl_penalty(
                logprob=no_padding_2_padding(model_output["log_probs"], data),
                ref_logprob=data.select("ref_log_prob").to_padded_tensor()["ref_log_prob"],
                kl_penalty=config.kl_loss_type,
            )
            loss = loss + config.kl_loss_coef * uncounted(kl, "kl_loss")
        return loss, metrics


@dataclass(frozen=True)
class WeightedValueLoss:
    """It is sent to the critic's workers. Its fields are all that verl's loss reads of their config.

    A target that held the weight would be right only until the critic's first update of the step.
    """

    cliprange_value: float
    loss_agg_mode: str
    loss_scale_factor: int | None

    def __call__(self, model_output: Any, data: Any, dp_group: Any = None) -> tuple[torch.Tensor, Any]:
        data = _with_usual_tokens(data)
        with torch.no_grad():
            _, metrics = value_loss(self, model_output, data, dp_group)  # pyright: ignore[reportArgumentType]
        padded = data.select("values", "returns", WEIGHTS).to_padded_tensor()
        loss, _ = compute_value_loss(
            vpreds=no_padding_2_padding(model_output["values"], data),
            returns=padded["returns"],
            values=padded["values"],
            response_mask=padded[WEIGHTS],  # which this function multiplies by
            cliprange_value=self.cliprange_value,
            loss_agg_mode=self.loss_agg_mode,
            dp_size=data["dp_size"],
            batch_num_tokens=data["batch_num_tokens"],
            global_batch_size=data["global_batch_size"],
            loss_scale_factor=self.loss_scale_factor,
        )
        metrics["critic/vf_loss"] = Metric(value=loss, aggregation=metrics["critic/vf_loss"].aggregation)
        return loss, metrics


def _with_usual_tokens(data: Any) -> Any:
    """Return a micro-batch that `token-mean` divides by the tokens of a mini-batch without the gate."""
    data = data.copy()
    assign_non_tensor_data(data, "batch_num_tokens", data["global_batch_size"] * data[EPISODE_TOKENS])
    return data
