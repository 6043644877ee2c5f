"""verl's value loss, with the audits' weights.

A token after a flag stands for the tokens of the episodes that were aborted there. verl's own loss casts its
mask to bool. A target that held the weight would be right only until the critic's first update of the step.
"""

# pyright: reportMissingImports=false

from dataclasses import dataclass
from typing import Any

import torch
from verl.trainer.ppo.core_algos import compute_value_loss
from verl.utils.metric import Metric
from verl.workers.utils.losses import value_loss
from verl.workers.utils.padding import no_padding_2_padding

WEIGHTS = "doomcut_weights"
"""The field of a step's rows that holds 1 over each sampled token's chance of being generated."""


@dataclass(frozen=True)
class WeightedValueLoss:
    """It is sent to the critic's workers. Its fields are all that verl's loss reads of their config."""

    cliprange_value: float
    loss_agg_mode: str
    loss_scale_factor: int | None

    def __call__(self, model_output: Any, data: Any, dp_group: Any = None) -> tuple[torch.Tensor, Any]:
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
