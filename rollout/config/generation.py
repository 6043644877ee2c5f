"""The sections that say how episodes are generated: `model`, `engine`, `sampling` and `limits`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ...envs.adapters import user_code
from ...envs.grammar import Constraint
from .section import Section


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
        """The keyword arguments for transformers' `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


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
    factory: Annotated[str, AfterValidator(user_code.function_reference)] | None = Field(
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
        """The most model calls in an episode, counting retries."""
        return self.turns * (1 + self.retries)
