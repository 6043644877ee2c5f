"""Every setting, with its default and its meaning."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from ..calibration.types import Method, Promise
from ..envs import GymSuite, TextCraftSuite
from ..probes.types import ScorerKind
from .types import Mode


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class WarmStartConfig(Section):
    demonstrations: int = Field(
        default=144, ge=1, description="Solver episodes on train goals, each seen once."
    )
    batch_size: int = Field(default=4, ge=1, description="Demonstrations in each AdamW step.")
    learning_rate: float = Field(default=3e-4, gt=0, description="The peak rate, which then falls to zero.")
    depths: list[Literal[1, 2, 3, 4]] = Field(
        default=[1, 2], min_length=1, description="Depths of their goals."
    )


class ModelConfig(Section):
    name: str = Field(min_length=1, description="A Hugging Face model id, or a folder.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="`auto` is the checkpoint's type on CUDA, and float32 elsewhere."
    )
    template_kwargs: dict[str, Any] = Field(
        default={}, description="Passed to the chat template, such as `enable_thinking: false`."
    )
    warm_start: WarmStartConfig | None = Field(
        default=None, description="Fine-tune on TextCraft demonstrations first; the result is cached."
    )


class EngineConfig(Section):
    type: Literal["auto", "transformers"] = Field(default="auto", description="`auto` takes `transformers`.")
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(default="auto", description="`auto` prefers a GPU.")
    step_tokens: int = Field(default=2048, ge=1, description="The most prompt tokens in one forward pass.")


class SamplingConfig(Section):
    temperature: float = Field(
        default=1.0, gt=0, description="Above 0; for greedy decoding set `top_k` to 1."
    )
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Keep the likeliest tokens with this total mass."
    )
    top_k: int | None = Field(default=None, ge=1, description="Keep this many of the likeliest tokens.")


class LimitsConfig(Section):
    turns: int = Field(default=20, ge=1, description="The turn cap.")
    reply_tokens: int = Field(default=256, ge=1, description="The most tokens in one reply.")
    context_tokens: int = Field(
        default=8192, ge=2, description="The most tokens in an episode, prompt included."
    )
    stop_on_cut_off: bool = Field(
        default=False, description="End the episode at a reply that is too long, rather than tell the policy."
    )


class WorkersConfig(Section):
    count: int = Field(default=1, ge=1, description="Rollout workers, each with its own copy of the model.")
    slots: int = Field(default=32, ge=1, description="Episodes that each worker plays at once.")
    threads: int | None = Field(
        default=None,
        ge=1,
        description="CPU threads each; by default an equal share of a private cluster, else 1.",
    )
    retries: int = Field(default=2, ge=0, description="Further attempts at an episode that hits an error.")
    episode_timeout: float = Field(
        default=3600, gt=0, description="Seconds before an attempt counts as an error."
    )
    start_timeout: float = Field(
        default=1800, gt=0, description="Seconds to be scheduled and load the model."
    )


class GateConfig(Section):
    mode: Mode | None = Field(
        default=None,
        description="`off`, `shadow` or `abort`; by default `abort` with a cascade, else `shadow`.",
    )
    audit_probability: float = Field(
        default=0.1, ge=0, le=1, description="The chance a flagged episode plays on."
    )
    timeout: float = Field(default=5.0, gt=0, description="Seconds to wait for the scorer before playing on.")

    @field_validator("mode", mode="before")
    @classmethod
    def _yaml_off(cls, mode: object) -> object:
        return "off" if mode is False else mode  # YAML reads a bare `off` as false


class ProbesConfig(Section):
    scorer: ScorerKind | Literal["auto"] = Field(
        default="auto", description="`probe`, `behaviour` or `both`; `auto` chooses by cross-validation."
    )
    layers: list[PositiveInt] | None = Field(
        default=None,
        min_length=1,
        description="Indices of `hidden_states` to try; by default four, evenly spaced.",
    )


class CalibrationConfig(Section):
    recall: float = Field(default=0.9, gt=0, lt=1, description="The share of successes to keep.")
    method: Method = Field(default="expected", description="`expected` or `paper`.")
    promise: Promise = Field(
        default="new_tasks", description="`new_tasks` or `pool`; it sets how tasks are drawn."
    )
    episodes: int = Field(default=1000, ge=1, description="Episodes in the labelled collection of `run`.")
    calibrate_share: float = Field(
        default=0.35, gt=0, description="The share of them that sets the threshold."
    )
    test_share: float = Field(default=0.25, ge=0, description="The share held out to measure the result.")

    @model_validator(mode="after")
    def _leaves_some_to_fit(self) -> Self:
        if self.calibrate_share + self.test_share >= 1:
            raise ValueError("calibrate_share and test_share must leave some episodes to fit on")
        return self


class RayConfig(Section):
    address: str | None = Field(
        default=None, description="A cluster to join; by default a private one is started."
    )


class WandbConfig(Section):
    mode: Literal["auto", "offline", "disabled"] = Field(
        default="auto", description="`auto` obeys `WANDB_MODE`, and without it is online only with a login."
    )
    project: str | None = Field(default=None, description="By default `WANDB_PROJECT`, or else `doomcut`.")
    entity: str | None = Field(default=None, description="The team or user.")
    name: str | None = Field(default=None, description="By default the name of the output folder.")
    interval: float = Field(
        default=5.0, gt=0, description="Seconds between points, in W&B and in the JSONL file."
    )


class PriceConfig(Section):
    gpu_hour: float | None = Field(
        default=None, ge=0, description="The price of one worker's device for an hour."
    )
    million_tokens: float | None = Field(
        default=None, ge=0, description="The price of a million generated tokens; used without `gpu_hour`."
    )


class Config(Section):
    model: ModelConfig
    episodes: int = Field(
        default=256, ge=1, description="How many `collect` starts, as does the last part of `run`."
    )
    seed: int = Field(default=0, ge=0, description="Fixes the tasks drawn, sampling, audits and splits.")
    env: Annotated[TextCraftSuite | GymSuite, Field(discriminator="type")] = Field(
        default_factory=TextCraftSuite
    )
    engine: EngineConfig = EngineConfig()
    sampling: SamplingConfig = SamplingConfig()
    limits: LimitsConfig = LimitsConfig()
    workers: WorkersConfig = WorkersConfig()
    gate: GateConfig = GateConfig()
    probes: ProbesConfig = ProbesConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    ray: RayConfig = RayConfig()
    wandb: WandbConfig = WandbConfig()
    price: PriceConfig = PriceConfig()

    @field_validator("env", mode="before")
    @classmethod
    def _textcraft_by_default(cls, env: object) -> object:
        return {"type": "textcraft"} | env if isinstance(env, dict) else env

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.limits.reply_tokens >= self.limits.context_tokens:
            raise ValueError("limits.reply_tokens must be less than limits.context_tokens")
        if self.model.warm_start and not isinstance(self.env, TextCraftSuite):
            raise ValueError("model.warm_start needs TextCraft, whose solver writes the demonstrations")
        return self
