"""A *config* describes a job for the collector: the model, the environment, the workers and the gate. It is a
YAML file or the name of a [shipped config](#shipped-configs), and `key=value` arguments override it, as in
`doomcut collect quickstart episodes=500 env.depths=[1,2] --out runs/a`. Unknown keys and impossible values
are errors, raised before a model loads.

The gate *flags* an episode that looks doomed, and then *aborts* it, unless a random draw makes it an *audit*,
which runs on. A *scorer* is the model that predicts failure, and a *cascade* is a calibrated scorer and
threshold, saved in a file. *Recall* is the share of would-be successes that are kept.
"""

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
        default=144,
        ge=1,
        description="How many of the solver's episodes on `train` goals to fine-tune on. Each is seen once.",
    )
    batch_size: int = Field(default=4, ge=1, description="Demonstrations in each AdamW step.")
    learning_rate: float = Field(
        default=3e-4, gt=0, description="The peak learning rate, which then falls to zero."
    )
    depths: list[Literal[1, 2, 3, 4]] = Field(
        default=[1, 2], min_length=1, description="TextCraft: the recipe depths of the demonstrations' goals."
    )


class ModelConfig(Section):
    name: str = Field(min_length=1, description="The policy: a Hugging Face model id, or a folder.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        description="`float32`, `bfloat16`, `float16`, or `auto`: the checkpoint's type on CUDA, and "
        "float32 elsewhere. In a cascade's conditions, `auto` assumes that a cluster joined by "
        "`ray.address` has GPUs.",
    )
    revision: str | None = Field(default=None, description="The branch, tag or commit of a model on the hub.")
    trust_remote_code: bool = Field(default=False, description="Run the code that comes with the model.")
    tokenizer: str | None = Field(
        default=None,
        description="The tokenizer's id or folder, if it is not the model's own. Every node needs the "
        "folder at the same path.",
    )
    chat_template: str | None = Field(
        default=None, description="A Jinja chat template, as text, to use in place of the tokenizer's."
    )
    renderer: str | None = Field(
        default=None,
        description="With `env.type=tools`, the [format of tool calls](environments.md#tool-call-formats): "
        "a name in the package `renderers`, or `template`. By default it follows from `model.name`.",
    )
    template_kwargs: dict[str, Any] = Field(
        default={},
        description="Arguments for the chat template, such as `enable_thinking: false`. Llama 3's template "
        "puts today's date in the prompt; set `date_string`, so that the prompt stays the one that a "
        "cascade was calibrated for.",
    )
    warm_start: WarmStartConfig | None = Field(
        default=None,
        description="TextCraft and WebShop: first [fine-tune the model](environments.md#warm-start) on a "
        "scripted solver's episodes. The result is cached.",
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
        description="The [engine](engines.md): `transformers`, `vllm`, `custom`, or `auto`, which takes "
        "vLLM on a worker that has it and a GPU, and otherwise transformers.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto",
        description="`cpu`, `cuda`, `mps`, or `auto`, which prefers a GPU. A job that has a GPU and cannot "
        "use it stops, and names the cause. To run it on the CPU, set `cpu`, and leave out "
        "`workers.devices` and `workers.gpus`.",
    )
    activations: Literal["tap", "observer"] = Field(
        default="tap",
        description="Where hidden states come from: `tap` reads them from the pass that generates, and "
        "`observer` runs a [frozen copy of the model](engines.md#the-observer).",
    )
    step_tokens: int = Field(
        default=2048, ge=1, description="transformers: the most prompt tokens in one pass."
    )
    gpu_memory: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="vLLM: the share of a GPU's memory that the workers on it take together. If less is "
        "free, the KV cache is smaller, with a warning.",
    )
    weight_transfer: Literal["nccl", "ipc"] | None = Field(
        default=None,
        description="vLLM: [send new weights](collector.md#updating-weights) from GPU to GPU, by `nccl` or "
        "`ipc`. By default they are sent as files.",
    )
    lora_rank: int | None = Field(
        default=None,
        ge=1,
        le=512,
        description="vLLM: the rank of the LoRA adapters that you will send. Without it, the first one "
        "restarts the engine.",
    )
    options: dict[str, Any] = Field(
        default={},
        description="Further arguments for vLLM's `AsyncEngineArgs`, such as `max_num_batched_tokens: "
        "4096`, or for a custom engine to read.",
    )
    factory: Annotated[str, AfterValidator(_factory)] | None = Field(
        default=None,
        description="With `engine.type=custom`: the `module:name` or `file.py:name` that [makes the "
        "engine](engines.md#writing-an-engine) from the config and the model's path.",
    )

    @model_validator(mode="after")
    def _custom_has_a_factory(self) -> Self:
        if (self.type == "custom") != (self.factory is not None):
            raise ValueError("type=custom and factory go together: set both, or neither")
        return self


class SamplingConfig(Section):
    temperature: float = Field(
        default=1.0,
        gt=0,
        description="The sampling temperature, above 0. For greedy decoding, set `sampling.top_k` to 1.",
    )
    top_p: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Sample only from the likeliest tokens that have this total probability.",
    )
    top_k: int | None = Field(
        default=None, ge=1, description="Sample only from this many of the likeliest tokens."
    )
    constrain: Constraint = Field(
        default="none",
        description="[Constrained decoding](environments.md#constrained-decoding): `none`; `format` keeps "
        "replies in the action format; `actions` also keeps to the environment's valid actions.",
    )


class LimitsConfig(Section):
    turns: int = Field(default=20, ge=1, description="The most turns in an episode. Retries do not count.")
    retries: int = Field(
        default=2,
        ge=0,
        description="How often a turn is retried after a malformed or cut-off reply. With 0, every reply "
        "uses a turn, as in AgentGym.",
    )
    reply_tokens: int = Field(default=256, ge=1, description="The most tokens in one reply.")
    context_tokens: int = Field(
        default=8192, ge=2, description="The most tokens in an episode, including the prompt."
    )
    stop_on_cut_off: bool = Field(
        default=False,
        description="End the episode when a reply reaches `limits.reply_tokens`, instead of telling the "
        "policy and going on.",
    )
    generated_tokens: int | None = Field(
        default=None,
        ge=1,
        description="A token cap: no turn starts once an episode has generated this many tokens.",
    )

    @property
    def rounds(self) -> int:
        """The most calls in an episode."""
        return self.turns * (1 + self.retries)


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
        if self.devices and (
            len(set(self.devices)) < len(self.devices) or len(self.devices) % self.tensor_parallel
        ):
            raise ValueError("devices must all differ, and their number be a multiple of tensor_parallel")
        return self


class GateConfig(Section):
    mode: Mode | None = Field(
        default=None,
        description="`off`; `shadow`, which flags but aborts nothing; or `abort`. By default `abort` with a "
        "cascade, and otherwise `shadow`. See [gate modes](collector.md#gate-modes).",
    )
    audit_probability: float = Field(
        default=0.1,
        ge=0,
        le=1,
        description="The chance that a flagged episode is audited: it runs on, to show what aborts cost. In "
        "training, it is the least such chance.",
    )
    timeout: float = Field(
        default=5.0, gt=0, description="Seconds to wait for the scorer. After that, the episode runs on."
    )
    replicas: int = Field(
        default=1,
        ge=1,
        description="The number of scorer processes, at most `workers.count`. Each worker uses one of them.",
    )
    allow_changes: list[str] = Field(
        default=[],
        description="Conditions, such as `env.id`, whose change you know not to affect the episodes. A "
        "cascade or a resume is then [not refused](collector.md#changes-that-are-refused) for it.",
    )
    every_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Let the gate also decide [inside a reply](engines.md#long-replies), each time this "
        "many tokens have been generated.",
    )

    @field_validator("mode", mode="before")
    @classmethod
    def _yaml_off(cls, mode: object) -> object:
        return "off" if mode is False else mode  # YAML reads a bare `off` as false


class ProbesConfig(Section):
    scorer: ScorerKind | Literal["auto"] = Field(
        default="auto",
        description="The [scorer](scorers.md): `probe` (on a hidden state), `behaviour` (counts and "
        "log-probabilities), `both`, `combined` (also the text and the task's history), `stack` (the "
        "paper's) or `auditor` (a judge). `auto` picks among the first three by cross-validation; it means "
        "`stack` with the method `paper`, and `combined` in training.",
    )
    auditor: str | None = Field(
        default=None,
        description="The judge, a second model that reads the episode: a Hugging Face id or a folder.",
    )
    layers: list[PositiveInt] | None = Field(
        default=None,
        min_length=1,
        description="The indices into `hidden_states` to try a probe on; by default four, evenly spaced.",
    )

    @model_validator(mode="after")
    def _has_its_auditor(self) -> Self:
        if self.scorer == "auditor" and not self.auditor:
            raise ValueError("the scorer `auditor` is a judge, and needs a model in probes.auditor")
        return self


class CalibrationConfig(Section):
    recall: float = Field(
        default=0.9, gt=0, lt=1, description="The target recall: the share of would-be successes to keep."
    )
    method: Method = Field(
        default="expected",
        description="How the [threshold is set](calibration.md): `expected` meets the target on average, "
        "`certified` meets it with probability 1 - `calibration.delta`, and `paper` is the published "
        "search.",
    )
    delta: float = Field(
        default=0.05,
        gt=0,
        lt=1,
        description="With the method `certified`: the allowed chance of missing the target.",
    )
    cost: Cost = Field(
        default="generated",
        description="Which tokens to save: `generated`, or `total`, which counts prefill too.",
    )
    promise: Promise = Field(
        default="new_tasks",
        description="What the recall is promised for: `new_tasks` that calibration never saw, or new "
        "episodes from the same `pool` of tasks. With `pool` each task is drawn independently; with "
        "`new_tasks` they are drawn in shuffled passes.",
    )
    episodes: int = Field(
        default=1000,
        ge=1,
        description="How many episodes `doomcut run` collects without aborts, to fit and calibrate on.",
    )
    calibrate_share: float = Field(
        default=0.35, gt=0, description="The share of `calibration.episodes` that sets the threshold."
    )
    test_share: float = Field(
        default=0.25,
        ge=0,
        description="The share of `calibration.episodes` held out to measure the result. The scorer is "
        "fitted on what neither share takes.",
    )
    splits: int = Field(
        default=5, ge=1, description="How many random splits the report's evaluation repeats."
    )

    @model_validator(mode="after")
    def _leaves_some_to_fit(self) -> Self:
        if self.calibrate_share + self.test_share >= 1:
            raise ValueError("calibrate_share and test_share must leave some episodes to fit on")
        return self


class TrainingConfig(Section):
    guarantee: Guarantee = Field(
        default="anytime",
        description="`anytime` keeps a lower bound on the whole run's recall above the target; `expected` "
        "only steers towards the target.",
    )
    estimator: Estimator = Field(
        default="unbiased",
        description="How [advantages](advantages.md) treat aborts: `unbiased`, or for comparison the biased "
        "`drop` (leave them out) or `zero` (a reward of 0).",
    )
    max_staleness: int = Field(
        default=0,
        ge=0,
        description="How many batches may start running before the previous one has been trained on.",
    )
    window: int = Field(
        default=2048, ge=32, description="How many of the latest episodes the scorer is fitted on."
    )
    refit_every: int = Field(
        default=512, ge=1, description="Episodes between fits of the scorer; fewer early in a run."
    )
    sleep: bool = Field(default=False, description="Free the workers' GPU memory while the trainer works.")
    baseline: Baseline = Field(
        default="turn",
        description="What a reward is compared with: the gate's forecast before each `turn`, or the mean of "
        "the other episodes of its `group`.",
    )
    stopping: Stopping = Field(
        default="gradual",
        description="`gradual` lowers a flagged episode's chance of running on turn by turn. `one_coin` "
        "makes one random draw at the flag, between an abort and an audit, and saves as many tokens as the "
        "recall allows.",
    )
    skip_tasks: bool = Field(default=False, description="Start fewer episodes of tasks that always fail.")
    stop_successes: bool = Field(
        default=False,
        description="Also stop episodes, and skip tasks, that are sure to succeed. Such stops count against "
        "the recall.",
    )
    skip_below: float = Field(
        default=0.2,
        ge=0,
        description="Let the learner skip, at random, an episode's last turns if their advantages are below "
        "this share of the reward gap between success and failure. 0 turns it off.",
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
        default=None,
        description="The Ray cluster to join, such as `auto`. By default a private one is started, unless "
        "your program has started Ray.",
    )
    autoscaling: bool = Field(
        default=False,
        description="Wait for nodes that the cluster lacks, instead of failing. If it has no GPU yet, also "
        "set `engine.device=cuda`.",
    )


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
