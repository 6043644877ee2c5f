"""A whole job's config: its sections, and the checks that span more than one of them."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...envs import AgentGymSuite, GymSuite, TextCraftSuite, ToolSuite, WebShopSuite
from ...envs.adapters.user_suite import UserSuite
from .cluster import RayConfig, WorkersConfig
from .gating import CalibrationConfig, GateConfig, ProbesConfig, TrainingConfig
from .generation import EngineConfig, LimitsConfig, ModelConfig, SamplingConfig
from .section import Section
from .tracking import PriceConfig, WandbConfig


class Config(Section):
    model: ModelConfig
    episodes: int = Field(
        default=256,
        ge=1,
        description="How many episodes `doomcut collect` starts, and `doomcut run` after it has calibrated.",
    )
    seed: int = Field(default=0, ge=0, description="Fixes the tasks drawn, sampling, audits and splits.")
    runtime: Literal["ray", "local"] = Field(
        default="ray",
        description="`ray`, or `local`, which runs one worker with all the slots in this process, for "
        "debugging and notebooks.",
    )
    env: Annotated[
        TextCraftSuite | WebShopSuite | GymSuite | AgentGymSuite | ToolSuite, Field(discriminator="type")
    ] = Field(
        default_factory=TextCraftSuite,
        description="The [environment](environments.md). `env.type` is `textcraft`, `webshop`, `gym`, "
        "`agentgym` or `tools`. A job with no `env` at all runs TextCraft, with a warning.",
    )
    engine: EngineConfig = EngineConfig()
    sampling: SamplingConfig = SamplingConfig()
    limits: LimitsConfig = LimitsConfig()
    workers: WorkersConfig = WorkersConfig()
    gate: GateConfig = GateConfig()
    probes: ProbesConfig = ProbesConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    training: TrainingConfig = TrainingConfig()
    ray: RayConfig = RayConfig()
    wandb: WandbConfig = WandbConfig()
    price: PriceConfig = PriceConfig()

    @property
    def rounds(self) -> int:
        """The most model calls in an episode, counting retries and the pauses inside replies."""
        limits = self.limits
        every = self.gate.every_tokens or limits.reply_tokens
        pauses_in_a_reply = (limits.reply_tokens - 1) // every
        pauses = min(limits.rounds * pauses_in_a_reply, limits.context_tokens // every)
        return limits.rounds + pauses

    @property
    def env_given(self) -> bool:
        """Whether the user chose the environment. If not, `env` is TextCraft by default."""
        return "env" in self.model_fields_set

    @field_validator("env", mode="before")
    @classmethod
    def _type_by_its_keys(cls, env: object) -> object:
        if not isinstance(env, dict):
            return env
        return {"type": "tools" if env.keys() & {"tools", "reward"} else "textcraft"} | env

    @model_validator(mode="after")
    def _replies_fit(self) -> Self:
        if self.limits.reply_tokens >= self.limits.context_tokens:
            raise ValueError("limits.reply_tokens must be less than limits.context_tokens")
        if (self.gate.every_tokens or 0) >= self.limits.reply_tokens:
            raise ValueError(
                "gate.every_tokens must be less than limits.reply_tokens, or no reply would pause"
            )
        return self

    @model_validator(mode="after")
    def _model_suits_the_env(self) -> Self:
        has_tools = isinstance(self.env, ToolSuite)
        constrained = self.sampling.constrain != "none"
        if self.model.warm_start and isinstance(self.env, UserSuite | ToolSuite):
            raise ValueError("model.warm_start needs TextCraft or WebShop, whose solvers it learns from")
        if has_tools and constrained:
            raise ValueError("sampling.constrain cannot hold a reply to the format of calls to tools")
        if self.model.renderer and not has_tools:
            raise ValueError("model.renderer is for env.type=tools alone")
        if self.model.chat_template and self.model.renderer not in (None, "template"):
            raise ValueError("model.renderer does not read model.chat_template; set one of them")
        own_format = isinstance(self.env, UserSuite) and self.env.parser and not self.env.action_format
        if own_format and constrained:
            raise ValueError(
                "sampling.constrain needs env.action_format, since it cannot see into env.parser"
            )
        return self

    @model_validator(mode="after")
    def _workers_suit_the_engine(self) -> Self:
        engine = self.engine
        workers = self.workers
        if engine.type not in ("auto", "vllm") and (workers.tensor_parallel > 1 or engine.weight_transfer):
            raise ValueError("workers.tensor_parallel and engine.weight_transfer need engine.type=vllm")
        if engine.weight_transfer == "ipc" and len(workers.devices or ()) != 1:
            raise ValueError("engine.weight_transfer=ipc needs workers.devices to be the trainer's one GPU")
        if engine.device in ("cpu", "mps") and (workers.gpus or workers.devices):
            raise ValueError(f"workers.gpus and workers.devices contradict engine.device={engine.device}")
        placed = self.ray.address or workers.devices or workers.gpus or engine.weight_transfer
        if self.runtime == "local" and placed:
            raise ValueError(
                "ray.address, workers.devices, workers.gpus and engine.weight_transfer need runtime=ray"
            )
        if self.gate.replicas > workers.count:
            raise ValueError("gate.replicas cannot exceed workers.count, since a worker uses one replica")
        return self
