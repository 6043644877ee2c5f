"""The vLLM engine: its async engine, with prefix caching, compilation and CUDA graphs on, and the tap."""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false

import asyncio
import logging
import math
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ...config import Config
from ...weights.files import Adapter, HeldBase, WeightFiles
from ..base import Description, Generation, Request
from .adapters import AdapterSlot
from .arguments import LoraRoom, engine_arguments, set_environment
from .fetcher import Fetcher
from .preemptions import Preemptions
from .reference import agrees, reference_states
from .tap import request_name

log = logging.getLogger(__name__)

VERSION = "0.35"
"""The tap reaches into the model runner, which changes between releases."""

_ADVICE = "set engine.activations=observer, or engine.type=transformers"


def check_version(version: str) -> None:
    if not version.startswith(f"{VERSION}."):
        raise ValueError(
            f"the tap, which reads hidden states, works with vLLM {VERSION}, not {version}; "
            f"install that, or {_ADVICE}"
        )


def warn_of_busy_gpus(memories: list[list[int] | None]) -> None:
    """Each rank's bytes asked for and bytes free. vLLM makes do with what it finds, and does not say so."""
    short = [(free, asked) for asked, free in filter(None, memories) if free < asked]
    if short:
        free, asked = min(short)
        log.warning(
            "The GPU had %.1f GiB free, and engine.gpu_memory asks for %.1f, so vLLM's KV cache is smaller. "
            "See in nvidia-smi what holds the rest; if it is the trainer, lower engine.gpu_memory.",
            free / 2**30,
            asked / 2**30,
        )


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
        set_environment(config)
        self._config = config
        self._path = model_path
        self.tapped_layers = layers
        self._share = share
        self._preemptions = Preemptions()
        self._open = False
        self._launch(LoraRoom.of(config.engine.lora_rank))
        self._running: dict[str, asyncio.Task[Generation]] = {}
        self._paused: dict[str, _Reply] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def dead(self) -> bool:
        return not self._open or self.llm.errored or self._fetcher.broken

    @property
    def requests_held(self) -> int:
        """How many requests this process keeps anything for. It is 0 once every episode has been released."""
        return max(len(self._running.keys() | self._paused.keys()), len(self._fetcher.unclosed))

    async def describe(self) -> Description:
        config = self.llm.vllm_config
        return {
            "graph_mode": (await self.llm.collective_rpc("doomcut_graph_mode"))[0],
            "prefill_tokens": config.scheduler_config.max_num_batched_tokens,
            "kv_tokens": config.cache_config.kv_cache_size_tokens,
            "preemptions": self._preemptions.count,
        }

    async def check(self) -> None:
        """A state taken while decoding must equal the same state from a prompt, and differ from the next.

        Where that is cheap, the lowest layer must also be what transformers makes of the checkpoint.
        """
        warn_of_busy_gpus(await self.llm.collective_rpc("doomcut_memory"))
        if not self.tapped_layers:
            return
        problem = (await self.llm.collective_rpc("doomcut_problem"))[0]
        if problem:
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
        name = self._config.model.name
        lowest = min(self.tapped_layers)
        if not (error < step / 2).all():
            raise ValueError(f"the tap on {name} in vLLM gives wrong states; {_ADVICE}")
        reference = await asyncio.to_thread(reference_states, self._config, self._path, context, lowest)
        if reference and not agrees(decoded[self.tapped_layers.index(lowest)], reference, lowest):
            raise ValueError(f"layer {lowest} of {name} differs between vLLM and transformers; {_ADVICE}")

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
        task = self._running.pop(episode_id, None)
        if task:
            task.cancel()  # vLLM aborts a request whose reader is cancelled
        reply = self._paused.pop(episode_id, None)
        if reply:
            self._end(reply)

    async def load_weights(self, files: WeightFiles) -> None:
        adapter = Adapter(Path(files.adapter)) if files.adapter else None
        room = self._room.holding(adapter) if adapter else self._room
        if room != self._room:
            advice = (
                f" Set engine.lora_rank={room.rank} to start with it." if room.rank > self._room.rank else ""
            )
            log.warning("vLLM restarts to make room for the adapter.%s", advice)
        if room != self._room or self.dead:
            self._launch(room)
            await self.check()
        await self.pause()
        try:
            with self._base.changing(files, adapter) as stale:
                if stale:
                    await self.llm.collective_rpc("doomcut_load", args=(files.checkpoint, files.adapter))
            await self._adapter.set(adapter)
        finally:
            await self.resume()

    async def begin_transfer(self) -> bool:
        """Pause for weights from another GPU. Return whether the engine has yet to join their group."""
        await self.pause()
        self._base.checkpoint = None
        await self._adapter.set(None)
        return not self._joined

    async def end_transfer(self) -> None:
        self._joined = True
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
        if self._open:
            self._open = False
            self._fetcher.disconnect()
            self.llm.shutdown()
            self.llm.shutdown = lambda: None  # its finaliser calls it again, and at exit prints a traceback
            self._adapter.close()

    def _launch(self, room: LoraRoom) -> None:
        """Start vLLM on the starting model. One that runs is ended only once the new settings have passed."""
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = AsyncEngineArgs(
            **engine_arguments(self._config, self._path, self.tapped_layers, self._share, room)
        )
        usage = UsageContext.LLM_CLASS  # its defaults are for throughput: up to 8 times the prefill budget
        settings = arguments.create_engine_config(usage)
        preemptions = self._preemptions
        self.close()
        self.llm: Any = AsyncLLM.from_vllm_config(
            settings,
            usage_context=usage,
            stat_loggers=[lambda *_: preemptions],
            enable_log_requests=arguments.enable_log_requests,
            disable_log_stats=arguments.disable_log_stats,
        )
        self._fetcher = Fetcher(self.llm)
        self._adapter = AdapterSlot(self.llm)
        self._room = room
        self._base = HeldBase(self._path)
        self._joined = False
        self._open = True

    async def _generate(self, request: Request) -> Generation:
        reply = self._paused.pop(request.episode_id) if request.sampled else self._begin(request)
        paused = False
        try:
            tokens, logprobs = await reply.read(request.sampled, request.room)
            if len(tokens) < request.room and not request.stop_tokens.intersection(tokens[-1:]):
                raise RuntimeError(f"vLLM ended a reply early, for the reason {reply.finish_reason!r}")
            if not all(map(math.isfinite, logprobs)):
                raise FloatingPointError("the model's logits are not finite; try model.dtype=float32")
            activations = None
            goes_on = request.pauses_after(tokens)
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

        sampling = self._config.sampling
        every = request.pause_every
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
        number = self._fetcher.open()
        before = len(request.token_ids) - 2
        pauses = range(before + every, before + request.max_tokens, every) if every else range(0)
        name = request_name(number, request.layers, pauses)
        prompt = tokens_input(request.token_ids)
        adapter = self._adapter.request
        return _Reply(
            number, bool(request.layers), self.llm.generate(prompt, parameters, name, lora_request=adapter)
        )

    def _end(self, reply: "_Reply") -> None:
        """vLLM aborts a request whose reader is closed."""
        self._fetcher.close(reply.number, reply.tapped)
        task = asyncio.create_task(reply.outputs.aclose())
        self._closing.add(task)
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
            self.cached_tokens = output.num_cached_tokens
            self.finish_reason = added.finish_reason
        if self.finish_reason:  # read to its end, so that closing it sends no abort
            await anext(self.outputs, None)
        return self.tokens[start : start + count], self.logprobs[start : start + count]
