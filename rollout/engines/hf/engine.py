"""The transformers engine: an async front to the scheduler and the model runner.

The scheduler is touched only on the event loop. Forward passes run in a thread, so that environments and
gates are served meanwhile.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from ...config import EngineConfig, LimitsConfig, SamplingConfig
from ...weights.files import WeightFiles
from ..base import Description, Generation, Request
from ..devices import find_device
from .runner import ModelRunner, Sampled
from .scheduler import Scheduler, Step

log = logging.getLogger(__name__)

FEWEST_STEP_TOKENS = 64
PASSES_TO_REGROW = 10_000
"""Many, because every change of size empties the cache."""


def out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed. torch has an exception type for that only on CUDA."""
    worded = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or worded


def load_model(
    path: str,
    device: str = "auto",
    dtype: str = "auto",
    edit: Callable[[Any], None] | None = None,
    **loading: Any,
) -> Any:
    """`edit` changes the model before it takes any room on the device."""
    device = find_device(device)
    if dtype == "auto" and device != "cuda":
        dtype = "float32"
    model: Any = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **loading)
    if edit:
        edit(model)
    return model.to(device)


class TransformersEngine:
    pauses = True

    def __init__(
        self,
        model: Any,
        slots: int,
        sampling: SamplingConfig,
        config: EngineConfig,
        tokenizer: Any = None,
        context_tokens: int = LimitsConfig().context_tokens,
    ) -> None:
        """Only requests with a grammar need the tokenizer, and only `describe` the `context_tokens`."""
        self._context_tokens = context_tokens
        self._preemptions = 0
        self._constraints = None
        if tokenizer is not None:
            from .constraints import Constraints

            self._constraints = Constraints(tokenizer, model.config.get_text_config().vocab_size)
        # One thread does all the torch work: each further thread would bring its own OpenMP pool.
        self._thread = ThreadPoolExecutor(
            1, "doomcut-engine", initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
        )
        self.runner = self._thread.submit(ModelRunner, model, slots, sampling).result()
        self.scheduler = Scheduler(slots, config.step_tokens)
        self.busy_seconds = 0.0
        self._moments = np.zeros((3, 4))
        """For a regression of a pass's seconds on 1, its generated tokens and its prefilled ones."""
        self._charged_seconds = 0.0
        self.dead = False
        self._full_size = slots, config.step_tokens
        self._passes_at_size = 0
        self._futures: dict[str, asyncio.Future[Generation]] = {}
        self._loop: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        if request.episode_id in self._futures:
            raise ValueError(f"episode {request.episode_id} already has a request")
        if request.grammar and not self._constraints:
            raise ValueError("a request has a grammar, but the engine was started without sampling.constrain")
        future = self._futures[request.episode_id] = asyncio.get_running_loop().create_future()
        matcher = None
        if request.grammar and self._constraints:
            matcher = await asyncio.to_thread(self._constraints.matcher, request.grammar, request.stop_tokens)
            for token in request.token_ids[len(request.token_ids) - request.sampled :]:
                matcher.accept_token(token)
        if not future.done():  # it may have been released meanwhile
            self.scheduler.add(request, matcher)
            self._kick()
        return await future

    def release(self, episode_id: str) -> None:
        self.scheduler.release(episode_id)
        future = self._futures.pop(episode_id, None)
        if future:
            future.cancel()
        if self.scheduler.sequences:
            self._kick()

    async def load_weights(self, files: WeightFiles) -> None:
        await self._without_cache(self.runner.load, files)

    async def sleep(self) -> None:
        await self._without_cache(self.runner.sleep)

    async def wake(self) -> None:
        await self._without_cache(self.runner.wake)

    async def describe(self) -> Description:
        """The cache takes its memory as episodes grow, so `kv_tokens` is the most that it may come to."""
        return {
            "graph_mode": "eager",
            "prefill_tokens": self.scheduler.step_tokens,
            "kv_tokens": self.scheduler.rows * self._context_tokens,
            "preemptions": self._preemptions,
        }

    def token_seconds(self) -> list[float]:
        """A pass's fixed cost is shared by the tokens that a full pass generates. Idle time is in neither."""
        fixed, generated, prefilled = np.linalg.lstsq(self._moments[:, :3], self._moments[:, 3], 1e-12)[0]
        return [max(0.0, float(generated + fixed / self.scheduler.rows)), max(0.0, float(prefilled))]

    @property
    def requests_held(self) -> int:
        """How many episodes the engine keeps anything for. It is 0 once every episode has been released."""
        return len(self._futures.keys() | self.scheduler.sequences.keys() | self.scheduler.row_of.keys())

    @property
    def passes(self) -> int:
        return int(self._moments[0, 0])

    def charge(self) -> float:
        """The busy seconds since the last call. A pass serves many episodes, so only the total is exact."""
        charged = self._charged_seconds
        self._charged_seconds = self.busy_seconds
        return self._charged_seconds - charged

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _without_cache(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._futures:
            raise RuntimeError("the engine still has requests")
        if self._loop and not self._loop.done():
            await self._loop  # the pass of a released request would mark its row as cached again
        self.scheduler.forget()
        await asyncio.wrap_future(self._thread.submit(action, *arguments))

    def _timed(self, step: Step) -> list[Sampled]:
        started = time.perf_counter()
        results = self.runner.run(step)
        seconds = time.perf_counter() - started
        prefilled = sum(chunk.end - chunk.start for chunk in step.chunks if chunk.sequence.prefilling)
        inputs = 1, len(results), prefilled
        self._moments = self._moments + np.outer(inputs, (*inputs, seconds))
        self.busy_seconds += seconds
        return results

    def _kick(self) -> None:
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while (step := self.scheduler.plan()).chunks:
            try:
                results = await asyncio.wrap_future(self._thread.submit(self._timed, step))
                if not all(math.isfinite(result.logprob) for result in results):
                    raise FloatingPointError("the model's logits are not finite; try model.dtype=float32")
            except Exception as error:
                if not out_of_memory(error):
                    self._fail(error)
                    return
                self._shed(step, str(error))
                continue
            self.scheduler.computed(step)
            for result in results:
                self._advance(result)
            self._regrow()
            # Episodes that need no gate come straight back with their next turn, in time for this step.
            await asyncio.sleep(0)

    def _advance(self, result: Sampled) -> None:
        sequence = result.sequence
        request = result.sequence.request
        if self.scheduler.sequences.get(request.episode_id) is not sequence:
            return  # released during the pass
        sequence.token_ids.append(result.token)
        sequence.logprobs.append(result.logprob)
        if result.final:
            del self.scheduler.sequences[request.episode_id]
            future = self._futures.pop(request.episode_id)
            if not future.done():
                reply = sequence.token_ids[len(request.token_ids) :]
                paused = request.pauses_after(reply)
                cut_off = not paused and result.token not in request.stop_tokens
                # The token before a pause is computed after it, as it would have been without one.
                prefilled = sequence.prefilled_tokens - bool(request.sampled)
                generation = Generation(
                    token_ids=reply,
                    logprobs=sequence.logprobs,
                    cut_off=cut_off,
                    prefilled_tokens=prefilled,
                    activations=result.activations,
                    paused=paused,
                )
                future.set_result(generation)

    def _shed(self, step: Step, cause: str) -> None:
        """Halve the episodes in the cache, and the tokens in a pass. The others wait their turn."""
        rows = self.scheduler.rows
        tokens = self.scheduler.step_tokens
        if rows > 1 or tokens > FEWEST_STEP_TOKENS:
            rows = max(1, rows // 2)
            tokens = max(min(tokens, FEWEST_STEP_TOKENS), tokens // 2)
            log.warning("Out of memory; going on with %d episodes at once and %d tokens a pass", rows, tokens)
        else:  # the fault is this episode's, and the others need not stay crowded for it
            rows, tokens = self._full_size
            name = step.chunks[0].sequence.request.episode_id
            self.scheduler.release(name)
            future = self._futures.pop(name, None)
            if future and not future.done():
                future.set_exception(MemoryError(f"even alone, the episode does not fit: {cause}"))
        self.resize(rows, tokens)

    def _regrow(self) -> None:
        """What took the memory, a few long episodes or another process, may be gone by now."""
        self._passes_at_size += 1
        rows = self.scheduler.rows
        tokens = self.scheduler.step_tokens
        if self._passes_at_size >= PASSES_TO_REGROW and (rows, tokens) != self._full_size:
            self.resize(min(2 * rows, self._full_size[0]), min(2 * tokens, self._full_size[1]))

    def resize(self, rows: int, tokens: int) -> None:
        self._passes_at_size = 0
        self._preemptions += sum(sequence.row is not None for sequence in self.scheduler.sequences.values())
        self.scheduler.resize(rows, tokens)
        self.runner.resize(rows)

    def _fail(self, error: Exception) -> None:
        """A pass that failed midway leaves the cache in an unknown state, so every request fails with it."""
        self.dead = "CUDA error" in str(error)  # these last until the process ends
        self.scheduler.sequences.clear()
        self.scheduler.forget()
        self.runner.kv.clear()
        for future in self._futures.values():
            if not future.done():
                future.set_exception(error)
        self._futures.clear()
