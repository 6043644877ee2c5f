"""The sections that say how a job's metrics are reported: `wandb` and `price`."""

from typing import Literal

from pydantic import Field

from .section import Section


class WandbConfig(Section):
    mode: Literal["auto", "offline", "disabled"] = Field(
        default="auto",
        description="`offline`, `disabled`, or `auto`, which obeys `WANDB_MODE`, and without that is online "
        "only if you are logged in.",
    )
    project: str | None = Field(
        default=None, description="The W&B project; by default `WANDB_PROJECT`, or else `doomcut`."
    )
    entity: str | None = Field(default=None, description="The W&B team or user.")
    name: str | None = Field(
        default=None, description="The W&B run's name; by default that of the output folder."
    )
    interval: float = Field(
        default=5.0, gt=0, description="Seconds between logged points, in W&B and in `metrics.jsonl`."
    )


class PriceConfig(Section):
    gpu_hour: float | None = Field(
        default=None,
        ge=0,
        description="For the metrics in money: the price of one GPU, or of one worker on a CPU, for an hour.",
    )
    million_tokens: float | None = Field(
        default=None,
        ge=0,
        description="The price of a million generated tokens. It is used if `price.gpu_hour` is not set.",
    )
