"""Every setting, with its default and its meaning."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from ...calibration.methods.online import Guarantee
from ...calibration.types import Cost, Method, Promise
from ...envs import AgentGymSuite, GymSuite, TextCraftSuite, ToolSuite, WebShopSuite
from ...envs.adapters import user_code
from ...envs.adapters.user_suite import UserSuite
from ...envs.grammar import Constraint
from ...probes.types import ScorerKind
from ..types import Baseline, Estimator, Mode, Stopping


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class WarmStartConfig(Section):
    demonstrations: int = Field(
        default=144, ge=1, description="Solver episodes on train goals, each seen once."
    )
    batch_size: int = Field(default=4, ge=1, description="Demonstrations in each AdamW step.")
    learning_rate: float = Field(default=3e-4, gt=0, description="The peak rate, which then falls to zero.")
    depths: list[Literal[1, 2, 3, 4]] = Field(
        default=[1, 2], min_length=1, description="TextCraft: depths of their goals."
    )


class ModelConfig(Section):
    name: str = Field(min_length=1, description="A Hugging Face model id, or a folder.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="`auto` is the checkpoint's type on CUDA, and float32 elsewhere."
    )
    revision: str | None = Field(default=None, description="The branch, tag or commit of a model on the hub.")
    trust_remote_code: bool = Field(default=False, description="Run the code that comes with the model.")
    tokenizer: str | None = Field(default=None, description="An id or a folder, if not the model's own.")
    chat_template: str | None = Field(default=None, description="Jinja text, in place of the tokenizer's.")
    renderer: str | None = Field(
        default=None, description="The format of calls to tools: a name in `renderers`, or `template`."
    )
    template_kwargs: dict[str, Any] = Field(
        default={}, description="Passed to the chat template, such as `enable_thinking: false`."
    )
    warm_start: WarmStartConfig | None = Field(
        default=None, description="Fine-tune on a solver's episodes first; the result is cached."
    )

    @property
    def loading(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


def _factory(reference: str) -> str:
    if not re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", reference := user_code.anchored(reference)):
        raise ValueError(f"{reference} is neither module:NAME nor file.py:NAME")
    return reference


class EngineConfig(Section):
    type: Literal["auto", "transformers", "vllm", "custom"] = Field(
        default="auto",
        description="`transformers`, `vllm` or `custom`; `auto` takes vLLM where a worker has it and a GPU.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="`auto` prefers a GPU. A job that has one and cannot use it stops."
    )
    activations: Literal["tap", "observer"] = Field(
        default="tap",
        description="`tap` reads the generating pass; `observer` runs a frozen copy of the model.",
    )
    step_tokens: int = Field(
        default=2048, ge=1, description="transformers: the most prompt tokens in one pass."
    )
    gpu_memory: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="vLLM: the part of a GPU's memory that its workers take together.",
    )
    weight_transfer: Literal["nccl", "ipc"] | None = Field(
        default=None, description="vLLM: send weights from GPU to GPU, by `nccl` or `ipc`, and not as files."
    )
    lora_rank: int | None = Field(
        default=None,
        ge=1,
        le=512,
        description="vLLM: the rank of the adapters to come. Without it, the first one restarts the engine.",
    )
    options: dict[str, Any] = Field(
        default={},
        description="Further arguments for vLLM's `AsyncEngineArgs`, or for a custom engine to read.",
    )
    factory: Annotated[str, AfterValidator(_factory)] | None = Field(
        default=None,
        description="For `custom`: a `module:name` or `file.py:name`, called with the config and the "
        "model's path.",
    )

    @model_validator(mode="after")
    def _custom_has_a_factory(self) -> Self:
        if (self.type == "custom") != (self.factory is not None):
            raise ValueError("type=custom and factory go together: set both, or neither")
        return self


class SamplingConfig(Section):
    temperature: float = Field(
        default=1.0, gt=0, description="Above 0; for greedy decoding set `top_k` to 1."
    )
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="Keep the likeliest tokens with this total mass."
    )
    top_k: int | None = Field(default=None, ge=1, description="Keep this many of the likeliest tokens.")
    constrain: Constraint = Field(
        default="none", description="Hold replies to the action `format`, or to the `actions` on offer."
    )


class LimitsConfig(Section):
    turns: int = Field(default=20, ge=1, description="The turn cap.")
    retries: int = Field(
        default=2, ge=0, description="Further calls in a turn whose reply is malformed or cut off."
    )
    reply_tokens: int = Field(default=256, ge=1, description="The most tokens in one reply.")
    context_tokens: int = Field(
        default=8192, ge=2, description="The most tokens in an episode, prompt included."
    )
    stop_on_cut_off: bool = Field(
        default=False, description="End the episode at a reply that is too long, rather than tell the policy."
    )
    generated_tokens: int | None = Field(
        default=None, ge=1, description="A token cap: no turn starts after so many generated tokens."
    )

    @property
    def rounds(self) -> int:
        """The most calls in an episode."""
        return self.turns * (1 + self.retries)


class WorkersConfig(Section):
    count: int = Field(default=1, ge=1, description="Rollout workers, each with its own copy of the model.")
    slots: int = Field(default=32, ge=1, description="Episodes that each worker plays at once.")
    threads: int | None = Field(
        default=None,
        ge=1,
        description="CPU threads each; by default an equal share of a private cluster, else 1.",
    )
    cpus: float | None = Field(
        default=None, gt=0, description="CPUs that each needs; by default its threads."
    )
    gpus: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The part of a GPU that each needs; by default as much as there is.",
    )
    tensor_parallel: int = Field(
        default=1, ge=1, description="vLLM: GPUs of one node that each model is split over."
    )
    placement: Literal["spread", "pack"] = Field(
        default="spread", description="`spread` over the nodes, or `pack` into as few as possible."
    )
    devices: list[NonNegativeInt] | None = Field(
        default=None,
        min_length=1,
        description="The driver's own GPUs to run on, without reserving them from Ray.",
    )
    retries: int = Field(default=2, ge=0, description="Further attempts at an episode that hits an error.")
    episode_timeout: float = Field(
        default=3600, gt=0, description="Seconds before an attempt counts as an error."
    )
    close_timeout: float = Field(
        default=30, gt=0, description="Seconds for an environment to end its step and close."
    )
    start_timeout: float = Field(
        default=1800, gt=0, description="Seconds to be scheduled, or to load the model or new weights."
    )

    @model_validator(mode="after")
    def _gpus_add_up(self) -> Self:
        if self.gpus and (self.tensor_parallel > 1 or self.devices):
            raise ValueError("gpus cannot be set with tensor_parallel or devices, which decide it")
        if self.devices and (
            len(set(self.devices)) < len(self.devices) or len(self.devices) % self.tensor_parallel
        ):
            raise ValueError("devices must all differ, and their number be a multiple of tensor_parallel")
        return self


class GateConfig(Section):
    mode: Mode | None = Field(
        default=None,
        description="`off`, `shadow` or `abort`; by default `abort` with a cascade, else `shadow`.",
    )
    audit_probability: float = Field(
        default=0.1, ge=0, le=1, description="The chance a flagged episode plays on."
    )
    timeout: float = Field(default=5.0, gt=0, description="Seconds to wait for the scorer before playing on.")
    replicas: int = Field(
        default=1, ge=1, description="Scorer actors, among which the workers are shared out."
    )
    allow_changes: list[str] = Field(
        default=[], description="Conditions, such as `env.id`, whose change does not affect the episodes."
    )
    every_tokens: int | None = Field(
        default=None, ge=1, description="Also decide inside a reply, after every so many tokens."
    )

    @field_validator("mode", mode="before")
    @classmethod
    def _yaml_off(cls, mode: object) -> object:
        return "off" if mode is False else mode  # YAML reads a bare `off` as false


class ProbesConfig(Section):
    scorer: ScorerKind | Literal["auto"] = Field(
        default="auto",
        description="`probe`, `behaviour`, `both`, `combined`, `stack` or `auditor`. "
        "`auto` cross-validates the first three; it is `stack` for the method `paper`, and `combined` in "
        "training.",
    )
    auditor: str | None = Field(default=None, description="The judge's model: a Hugging Face id or a folder.")
    layers: list[PositiveInt] | None = Field(
        default=None,
        min_length=1,
        description="Indices of `hidden_states` to try; by default four, evenly spaced.",
    )

    @model_validator(mode="after")
    def _has_its_auditor(self) -> Self:
        if self.scorer == "auditor" and not self.auditor:
            raise ValueError("the scorer `auditor` is a judge, and needs a model in probes.auditor")
        return self


class CalibrationConfig(Section):
    recall: float = Field(default=0.9, gt=0, lt=1, description="The share of successes to keep.")
    method: Method = Field(default="expected", description="`expected`, `certified` or `paper`.")
    delta: float = Field(
        default=0.05, gt=0, lt=1, description="`certified`: the chance of missing the target."
    )
    cost: Cost = Field(default="generated", description="Save `generated` tokens, or `total`: prefill too.")
    promise: Promise = Field(
        default="new_tasks", description="`new_tasks` or `pool`; it sets how tasks are drawn."
    )
    episodes: int = Field(default=1000, ge=1, description="Episodes in the labelled collection of `run`.")
    calibrate_share: float = Field(
        default=0.35, gt=0, description="The share of them that sets the threshold."
    )
    test_share: float = Field(default=0.25, ge=0, description="The share held out to measure the result.")
    splits: int = Field(default=5, ge=1, description="Repeated splits in the report's evaluation.")

    @model_validator(mode="after")
    def _leaves_some_to_fit(self) -> Self:
        if self.calibrate_share + self.test_share >= 1:
            raise ValueError("calibrate_share and test_share must leave some episodes to fit on")
        return self


class TrainingConfig(Section):
    guarantee: Guarantee = Field(
        default="anytime", description="`anytime` bounds the cumulative recall; `expected` only steers it."
    )
    estimator: Estimator = Field(
        default="unbiased", description="`unbiased`, or for comparison the biased `drop` or `zero`."
    )
    max_staleness: int = Field(
        default=0, ge=0, description="Batches that may start playing before the last has been trained on."
    )
    window: int = Field(
        default=2048, ge=32, description="The latest episodes, which the scorer is fitted on."
    )
    refit_every: int = Field(default=512, ge=1, description="Episodes between fits; fewer early on.")
    sleep: bool = Field(default=False, description="Free the workers' GPU memory while the trainer works.")
    baseline: Baseline = Field(
        default="turn", description="The gate's forecast before each `turn`, or the mean of the `group`."
    )
    stopping: Stopping = Field(
        default="gradual",
        description="A `gradual` fall in the chance of going on, or `one_coin`.",
    )
    skip_tasks: bool = Field(default=False, description="Start fewer episodes of tasks that are settled.")
    stop_successes: bool = Field(
        default=False, description="Also stop episodes, and skip tasks, that are sure to succeed."
    )
    skip_below: float = Field(
        default=0.2, ge=0, description="The size under which the learner keeps an advantage only by chance."
    )

    @model_validator(mode="after")
    def _sleeps_or_plays_ahead(self) -> Self:
        if self.sleep and self.max_staleness:
            raise ValueError(
                "workers cannot both sleep while the trainer works and run batches ahead of it; "
                "unset sleep or max_staleness"
            )
        return self


class RayConfig(Section):
    address: str | None = Field(
        default=None, description="A cluster to join; by default a private one is started."
    )
    autoscaling: bool = Field(
        default=False, description="Wait for nodes that the cluster lacks, rather than fail."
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
        default=None, ge=0, description="The price of a GPU, or of a worker on a CPU, for an hour."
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
    runtime: Literal["ray", "local"] = Field(
        default="ray", description="`local` runs in this process, as one worker with all the slots."
    )
    env: Annotated[
        TextCraftSuite | WebShopSuite | GymSuite | AgentGymSuite | ToolSuite, Field(discriminator="type")
    ] = Field(default_factory=TextCraftSuite)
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
        """The most calls in an episode, those that pause included."""
        limits, every = self.limits, self.gate.every_tokens or self.limits.reply_tokens
        in_replies = limits.rounds * ((limits.reply_tokens - 1) // every)
        return limits.rounds + min(in_replies, limits.context_tokens // every)

    @property
    def env_given(self) -> bool:
        """If not, `env` is TextCraft, which nobody asked for."""
        return "env" in self.model_fields_set

    @field_validator("env", mode="before")
    @classmethod
    def _type_by_its_keys(cls, env: object) -> object:
        if not isinstance(env, dict):
            return env
        return {"type": "tools" if env.keys() & {"tools", "reward"} else "textcraft"} | env

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.limits.reply_tokens >= self.limits.context_tokens:
            raise ValueError("limits.reply_tokens must be less than limits.context_tokens")
        if (self.gate.every_tokens or 0) >= self.limits.reply_tokens:
            raise ValueError(
                "gate.every_tokens must be less than limits.reply_tokens, or no reply would pause"
            )
        if self.model.warm_start and isinstance(self.env, UserSuite | ToolSuite):
            raise ValueError("model.warm_start needs TextCraft or WebShop, whose solvers it learns from")
        if isinstance(self.env, ToolSuite) and self.sampling.constrain != "none":
            raise ValueError("sampling.constrain cannot hold a reply to the format of calls to tools")
        if self.model.renderer and not isinstance(self.env, ToolSuite):
            raise ValueError("model.renderer is for env.type=tools alone")
        if self.model.chat_template and self.model.renderer not in (None, "template"):
            raise ValueError("model.renderer does not read model.chat_template; set one of them")
        own_format = isinstance(self.env, UserSuite) and self.env.parser and not self.env.action_format
        if own_format and self.sampling.constrain != "none":
            raise ValueError(
                "sampling.constrain needs env.action_format, since it cannot see into env.parser"
            )
        engine, workers = self.engine, self.workers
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
