"""The sections that say where a job runs: `workers` and `ray`."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from .section import Section


class WorkersConfig(Section):
    count: int = Field(
        default=1, ge=1, description="The number of workers. Each has its own copy of the model."
    )
    slots: int = Field(default=32, ge=1, description="Episodes that each worker runs at once.")
    threads: int | None = Field(
        default=None,
        ge=1,
        description="CPU threads for each worker. By default an equal share of the machine on a private "
        "cluster, and otherwise 1.",
    )
    cpus: float | None = Field(
        default=None,
        gt=0,
        description="CPUs to reserve for each worker on a cluster that you join; by default "
        "`workers.threads`.",
    )
    gpus: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The share of a GPU that each worker reserves. By default a whole one, or an equal "
        "share if the workers outnumber the GPUs.",
    )
    tensor_parallel: int = Field(
        default=1,
        ge=1,
        description="vLLM: the number of GPUs, on one node, that each copy of the model is split over.",
    )
    placement: Literal["spread", "pack"] = Field(
        default="spread",
        description="`spread` the workers over the nodes, or `pack` them into as few as possible.",
    )
    devices: list[NonNegativeInt] | None = Field(
        default=None,
        min_length=1,
        description="Run the workers on these GPUs of the calling process, numbered as it sees them, "
        "without reserving them from Ray. Use it to [share GPUs with a "
        "trainer](collector.md#sharing-gpus-with-a-trainer).",
    )
    retries: int = Field(default=2, ge=0, description="Further attempts at an episode that hits an error.")
    episode_timeout: float = Field(
        default=3600, gt=0, description="Seconds before an attempt at an episode counts as an error."
    )
    close_timeout: float = Field(
        default=30, gt=0, description="Seconds for an environment to end its step and close."
    )
    start_timeout: float = Field(
        default=1800,
        gt=0,
        description="Seconds for a worker to be scheduled, or to load the model or new weights.",
    )

    @model_validator(mode="after")
    def _gpus_add_up(self) -> Self:
        if self.gpus and (self.tensor_parallel > 1 or self.devices):
            raise ValueError("gpus cannot be set with tensor_parallel or devices, which decide it")
        devices = self.devices or []
        if len(set(devices)) < len(devices) or len(devices) % self.tensor_parallel:
            raise ValueError("devices must all differ, and their number be a multiple of tensor_parallel")
        return self


class RayConfig(Section):
    address: str | None = Field(
        default=None,
        description="The Ray cluster to join, such as `auto`. By default a private one is started, unless "
        "your program has started Ray.",
    )
    autoscaling: bool = Field(
        default=False,
        description="Wait for nodes that the cluster lacks, instead of failing. If it has no GPU yet, also "
        "set `engine.device=cuda`.",
    )
