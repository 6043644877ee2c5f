"""The vLLM engine: its async engine, with prefix caching, compilation and CUDA graphs on, and the tap."""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false

import asyncio
import math
import os
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import numpy as np
import torch

from ...config import Config
from ...weights.files import WeightFiles
from ..base import Description, Generation, Request
from .fetcher import Fetcher
from .preemptions import Preemptions
from .tap import WorkerExtension, request_name

VERSION = "0.35"
"""The tap reaches into the model runner, which changes between releases."""

_ADVICE = "set engine.activations=observer, or engine.type=transformers"


def check_version(version: str) -> None:
    if not version.startswith(f"{VERSION}."):
        raise ValueError(f"the tap works with vLLM {VERSION}, not {version}; install that, or {_ADVICE}")


def engine_arguments(
    config: Config, model_path: str, layers: tuple[int, ...], share: float
) -> dict[str, Any]:
    """`share` is the part of each of its GPUs that this engine may use."""
    on_gpu = torch.cuda.is_available()
    transfer = config.engine.weight_transfer
    defaults = {
        "max_model_len": config.limits.context_tokens,
        "max_num_seqs": config.workers.slots,
        "gpu_memory_utilization": config.engine.gpu_memory * share,
        "enable_prefix_caching": True,
        "enable_sleep_mode": on_gpu,
        "disable_log_stats": True,
        "trust_remote_code": config.model.trust_remote_code,
        "tokenizer": config.model.tokenizer,
    }
    fixed = {
        "model": model_path,
        "dtype": config.model.dtype if on_gpu or config.model.dtype != "auto" else "float32",
        "tensor_parallel_size": config.workers.tensor_parallel,
        "distributed_executor_backend": "mp" if config.workers.tensor_parallel > 1 else "uni",
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "speculative_config": None,
        "skip_tokenizer_init": config.sampling.constrain == "none",
        "structured_outputs_config": {"backend": "xgrammar"},
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
        "logprobs_mode": "processed_logprobs",  # after temperature, top-k and top-p, as in the other engine
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        "additional_config": {"doomcut_layers": list(layers)},  # part of the compile cache's key
        "weight_transfer_config": {"backend": transfer} if transfer else None,
    }
    if taken := sorted(config.engine.options.keys() & fixed.keys()):
        raise ValueError(
            f"engine.options.{taken[0]} cannot be set: doomcut needs it to be {fixed[taken[0]]!r}"
        )
    return defaults | config.engine.options | fixed


class VllmEngine:
    """Can tap the `layers` that it was made with. Await `check` before use."""

    pauses = True

    def __init__(self, config: Config, model_path: str, layers: tuple[int, ...], share: float = 1.0) -> None:
        try:
            version = metadata.version("vllm")
        except metadata.PackageNotFoundError:
            raise ValueError(
                "engine.type is vllm, which is not installed; install the extra `vllm`"
            ) from None
        if layers:
            check_version(version)
        _set_environment(config)
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = AsyncEngineArgs(**engine_arguments(config, model_path, layers, share))
        self._preemptions = preemptions = Preemptions()
        self.llm: Any = AsyncLLM.from_engine_args(
            arguments,
            usage_context=UsageContext.LLM_CLASS,  # its defaults are for throughput: 8 times the prefill
            stat_loggers=[lambda *_: preemptions],
        )
        self._config, self.tapped_layers = config, layers
        self._running: dict[str, asyncio.Task[Generation]] = {}
        self._fetcher = Fetcher(self.llm)
        self._paused: dict[str, _Reply] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def dead(self) -> bool:
        return self.llm.errored

    async def describe(self) -> Description:
        config = self.llm.vllm_config
        return {
            "graph_mode": (await self.llm.collective_rpc("doomcut_graph_mode"))[0],
            "prefill_tokens": config.scheduler_config.max_num_batched_tokens,
            "kv_tokens": config.cache_config.kv_cache_size_tokens,
            "preemptions": self._preemptions.count,
        }

    async def check(self) -> None:
        """A state taken while decoding must equal the same state from a prompt, and differ from the next."""
        if not self.tapped_layers:
            return
        if problem := (await self.llm.collective_rpc("doomcut_problem"))[0]:
            raise ValueError(f"cannot tap {self._config.model.name} in vLLM: {problem}; {_ADVICE}")

        async def ask(prompt: list[int], tokens: int) -> tuple[list[int], np.ndarray]:
            generation = await self.generate(
                Request("check", prompt, tokens, frozenset(), 0, self.tapped_layers)
            )
            assert generation.activations is not None
            return prompt + generation.token_ids[:-1], generation.activations

        context, decoded = await ask(list(range(3, 15)), 3)
        same, other = [(await ask(prompt, 1))[1] for prompt in (context, [*context, context[0]])]
        error, step = (np.linalg.norm(states - decoded, axis=1) for states in (same, other))
        if not (error < step / 2).all():
            raise ValueError(f"the tap on {self._config.model.name} in vLLM gives wrong states; {_ADVICE}")

    async def generate(self, request: Request) -> Generation:
        name = request.episode_id
        if name in self._running:
            raise ValueError(f"episode {name} already has a request")
        if not set(request.layers) <= set(self.tapped_layers):
            raise ValueError(f"vLLM was started to tap the layers {self.tapped_layers}, not {request.layers}")
        task = self._running[name] = asyncio.create_task(self._generate(request))
        try:
            return await task
        finally:
            if self._running.get(name) is task:
                del self._running[name]

    def release(self, episode_id: str) -> None:
        """Between turns there is nothing to free: vLLM evicts an idle prefix when it needs the room."""
        if task := self._running.pop(episode_id, None):
            task.cancel()  # vLLM aborts a request whose reader is cancelled
        if reply := self._paused.pop(episode_id, None):
            self._end(reply)

    async def load_weights(self, files: WeightFiles) -> None:
        await self.pause()
        try:
            await self.llm.collective_rpc("doomcut_load", args=(files.checkpoint, files.adapter))
        finally:
            await self.resume()

    async def pause(self) -> None:
        """Wait for the requests in progress, and clear the prefix cache."""
        await self.llm.pause_generation(mode="wait", clear_cache=True)

    async def resume(self) -> None:
        await self.llm.resume_generation()

    async def sleep(self) -> None:
        await self.llm.sleep(level=1)

    async def wake(self) -> None:
        await self.llm.wake_up()

    def close(self) -> None:
        self.llm.shutdown()

    async def _generate(self, request: Request) -> Generation:
        reply = self._paused.pop(request.episode_id) if request.sampled else self._begin(request)
        paused = False
        try:
            tokens, logprobs = await reply.read(request.sampled, request.room)
            if len(tokens) < request.room and not request.stop_tokens.intersection(tokens[-1:]):
                raise RuntimeError(f"vLLM ended a reply early, for the reason {reply.finish_reason!r}")
            if not all(map(math.isfinite, logprobs)):
                raise FloatingPointError("the model's logits are not finite; try model.dtype=float32")
            activations, goes_on = None, request.pauses_after(tokens)
            if request.layers:
                position = len(request.token_ids) + len(tokens) - 2
                flat = await self._fetcher.take(reply.number, position, last=not goes_on)
                activations = flat.reshape(len(request.layers), -1)
            prefilled = 0 if request.sampled else len(request.token_ids) - reply.cached_tokens
            paused = goes_on
            cut_off = not paused and tokens[-1] not in request.stop_tokens
            return Generation(tokens, logprobs, cut_off, prefilled, activations, paused=paused)
        finally:
            if paused:
                self._paused[request.episode_id] = reply
            else:
                self._end(reply)

    def _begin(self, request: Request) -> "_Reply":
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        sampling, every = self._config.sampling, request.pause_every
        parameters = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            seed=request.seed,
            max_tokens=request.max_tokens,
            stop_token_ids=list(request.stop_tokens),
            structured_outputs=StructuredOutputsParams(grammar=request.grammar) if request.grammar else None,
            ignore_eos=True,
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if every else RequestOutputKind.FINAL_ONLY,
        )
        number, before = self._fetcher.open(), len(request.token_ids) - 2
        pauses = range(before + every, before + request.max_tokens, every) if every else range(0)
        name = request_name(number, request.layers, pauses)
        return _Reply(
            number, bool(request.layers), self.llm.generate(tokens_input(request.token_ids), parameters, name)
        )

    def _end(self, reply: "_Reply") -> None:
        """vLLM aborts a request whose reader is closed."""
        self._fetcher.close(reply.number, reply.tapped)
        self._closing.add(task := asyncio.create_task(reply.outputs.aclose()))
        task.add_done_callback(self._closing.discard)


@dataclass
class _Reply:
    """One request to vLLM. A pause stops only the reading of it.

    It thus keeps its place in the batch, its random numbers and its grammar. The price is the few tokens that
    vLLM generates while the gate decides on an abort.
    """

    number: int
    tapped: bool
    outputs: AsyncGenerator[Any, None]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str | None = None

    async def read(self, start: int, count: int) -> tuple[list[int], list[float]]:
        while len(self.tokens) < start + count and self.finish_reason is None:
            output = await anext(self.outputs)
            added = output.outputs[0]
            steps = zip(added.token_ids, added.logprobs or (), strict=True)
            self.logprobs += [step[token].logprob for token, step in steps]
            self.tokens += added.token_ids
            self.cached_tokens, self.finish_reason = output.num_cached_tokens, added.finish_reason
        if self.finish_reason:  # read to its end, so that closing it sends no abort
            await anext(self.outputs, None)
        return self.tokens[start : start + count], self.logprobs[start : start + count]


def _set_environment(config: Config) -> None:
    """vLLM reads these on import, and its processes inherit them. The user's own values stand."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # an engine's processes are all on one machine
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_MAX_STOP_TOKEN_IDS": str(2**16),  # a bare action ends at any token with a line break
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if config.engine.weight_transfer == "ipc":
        defaults["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles come pickled, from our own driver
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
