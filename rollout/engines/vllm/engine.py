"""The vLLM engine: its async engine, with prefix caching, compilation and CUDA graphs on, and the tap."""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false

import asyncio
import math
import os
from importlib import metadata
from typing import Any

import numpy as np
import torch

from ...config import Config
from ...weights.files import WeightFiles
from ..base import Generation, Request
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
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = AsyncEngineArgs(**engine_arguments(config, model_path, layers, share))
        self.llm: Any = AsyncLLM.from_engine_args(arguments)
        self._config, self.tapped_layers = config, layers
        self._running: dict[str, asyncio.Task[Generation]] = {}
        self._fetcher = _Fetcher(self.llm)

    @property
    def dead(self) -> bool:
        return self.llm.errored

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
        number = self._fetcher.open()
        try:
            output = await self._complete(request, request_name(number, request.layers))
            reply = output.outputs[0]
            tokens = list(reply.token_ids)
            cut_off = not tokens or tokens[-1] not in request.stop_tokens
            if cut_off and len(tokens) < request.max_tokens:
                raise RuntimeError(f"vLLM ended a reply early, for the reason {reply.finish_reason!r}")
            logprobs = [step[token].logprob for token, step in zip(tokens, reply.logprobs, strict=True)]
            if not all(map(math.isfinite, logprobs)):
                raise FloatingPointError("the model's logits are not finite; try model.dtype=float32")
            activations = None
            if request.layers:
                flat = await self._fetcher.take(number, len(request.token_ids) + len(tokens) - 2)
                activations = flat.reshape(len(request.layers), -1)
            prefilled = len(request.token_ids) - output.num_cached_tokens
            return Generation(tokens, logprobs, cut_off, prefilled, activations)
        finally:
            self._fetcher.close(number, tapped=bool(request.layers))

    async def _complete(self, request: Request, name: str) -> Any:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        sampling = self._config.sampling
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
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        return [
            output async for output in self.llm.generate(tokens_input(request.token_ids), parameters, name)
        ][-1]


class _Fetcher:
    """One call to the tap is in flight at a time, for all the requests that finished since the last."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._issued = 0
        self._open: set[int] = set()
        self._wanted: list[tuple[int, int, asyncio.Future[np.ndarray]]] = []
        self._due = False
        self._sender: asyncio.Task[None] | None = None

    def open(self) -> int:
        self._open.add(self._issued)
        self._issued += 1
        return self._issued - 1

    async def take(self, number: int, position: int) -> np.ndarray:
        answer = asyncio.get_running_loop().create_future()
        self._wanted.append((number, position, answer))
        self.close(number, tapped=True)
        return await answer

    def close(self, number: int, tapped: bool) -> None:
        """The next call tells the tap to forget the request."""
        if number in self._open:
            self._open.remove(number)
            self._due |= tapped
            if self._due and (self._sender is None or self._sender.done()):
                self._sender = asyncio.create_task(self._send())

    async def _send(self) -> None:
        while self._due:
            wanted, self._wanted, self._due = self._wanted, [], False
            arguments = [[number, position] for number, position, _ in wanted], self._issued, list(self._open)
            try:
                found = (await self._llm.collective_rpc("doomcut_fetch", args=arguments))[0]
                failure: Exception = RuntimeError("the tap holds no activation for a reply")
            except Exception as error:
                found, failure = [None] * len(wanted), error
            for (_, _, answer), data in zip(wanted, found, strict=True):
                if answer.done():
                    continue
                if data is None:
                    answer.set_exception(failure)
                else:
                    answer.set_result(np.frombuffer(data, np.float32))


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
