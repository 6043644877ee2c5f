"""The requests that doctor sends to a worker's engine. The same seeds give the same prompts everywhere."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...rollout import Config
from ...rollout.engines import Engine, Generation, Request

MIXED = 32

TEXT = (
    "You are in a workshop with a table, a chest and a furnace. The goal is to craft a stone pickaxe. "
    "First get 3 logs, then turn them into planks and sticks. If a recipe fails, read the inventory and try "
    "another way. A customer asks for a blue cotton shirt that costs less than 40 dollars; search the shop, "
    "open the best result, choose the size, and buy it. Think about each step before you act, and give one "
    "action in each reply. What is 17 times 23? Write a function that returns the sum of a list of numbers."
)


@dataclass(frozen=True)
class Sample:
    kind: str
    request: Request
    generation: Generation


class Traffic:
    def __init__(self, engine: Engine, config: Config, words: list[int], layers: tuple[int, ...]) -> None:
        """`words` are the token ids of `TEXT`."""
        self._engine = engine
        self._words = words
        self._layers = layers
        self._context = config.limits.context_tokens
        self._slots = config.workers.slots
        self._free = asyncio.Semaphore(self._slots)
        self._names = itertools.count()

    async def short(self) -> list[Sample]:
        """Send the same prompts each time, so that a cache that outlives its weights shows."""
        return await asyncio.gather(*(self._ask("short", self._prompt(seed, 40), 6) for seed in range(4)))

    async def mixed(self) -> list[Sample]:
        """Send many lengths at once. One in four asks for no hidden state, and one for a single layer."""
        layers = [self._layers, self._layers, self._layers[-1:], ()]
        return await asyncio.gather(
            *(
                self._ask("mixed", self._prompt(100 + n, 2 + n * 37 % 67), 1 + n * 5 % 8, layers[n % 4])
                for n in range(MIXED)
            )
        )

    async def prefixed(self) -> list[Sample]:
        """A second turn, a sibling, and a repeat that meets a stop token, which a scheduler may run past."""
        first = await self._ask("prefix", self._prompt(200, 160, spare=16), 6)
        prompt = first.request.token_ids
        reply = first.generation.token_ids
        later = await asyncio.gather(
            self._ask("prefix", prompt + reply + self._prompt(201, 4), 4),
            self._ask("prefix", prompt[:-8] + self._prompt(202, 12), 4),
            self._ask("prefix", prompt, 6, stop=frozenset(reply[2:3])),
        )
        return [first, *later]

    async def chunked(self, budget: int) -> list[Sample]:
        """More prompt tokens than one pass takes; none if this job's limits never come to that."""
        length = min(budget + 17, self._context - 8)
        # The first of several may have a pass to itself.
        count = 1 if length > budget else budget // length + 2
        if count > self._slots:
            return []
        return await asyncio.gather(
            *(self._ask("chunked", self._prompt(300 + n, length), 4) for n in range(count))
        )

    async def preempted(self, preempt: Callable[[], Awaitable[object]]) -> list[Sample]:
        """Once the short request has ended, the others are in the middle of their replies."""
        count = min(3, self._slots - 1)
        tokens = min(48, self._context // 2)
        long = asyncio.gather(
            *(self._ask("preempted", self._prompt(400 + n, 20, tokens), tokens) for n in range(count))
        )

        async def interrupt() -> None:
            await asyncio.sleep(0)
            await self._ask("preempted", self._prompt(410, 20), 2)
            await preempt()

        return (await asyncio.gather(long, interrupt()))[0]

    async def tokens_a_second(self, tapped: bool, tokens: int, seconds: float) -> float:
        """Measure the throughput with every slot busy, and no prompt in the cache."""
        started = time.perf_counter()
        tokens = min(tokens, self._context // 2)

        async def slot() -> int:
            generated = 0
            while not generated or time.perf_counter() < started + seconds:
                prompt = self._prompt(None, 16, tokens)
                sample = await self._ask("timed", prompt, tokens, self._layers if tapped else ())
                generated += len(sample.generation.token_ids)
            return generated

        generated = await asyncio.gather(*(slot() for _ in range(self._slots)))
        return sum(generated) / (time.perf_counter() - started)

    def _prompt(self, seed: int | None, length: int, spare: int = 8) -> list[int]:
        """Phrases of real text in a random order: no two prompts begin alike, and none is mere noise."""
        length = max(2, min(length, self._context - spare))
        starts = np.random.default_rng(seed).integers(len(self._words) - 8, size=length // 8 + 1)
        return [token for start in starts for token in self._words[start : start + 8]][:length]

    async def _ask(
        self,
        kind: str,
        prompt: list[int],
        tokens: int,
        layers: tuple[int, ...] | None = None,
        stop: frozenset[int] = frozenset(),
    ) -> Sample:
        name = f"doctor-{next(self._names)}"
        layers = self._layers if layers is None else layers
        request = Request(name, prompt, tokens, stop, sum(prompt), layers)
        async with self._free:
            try:
                return Sample(kind, request, await self._engine.generate(request))
            finally:
                self._engine.release(name)


@asynccontextmanager
async def preempting(engine: Any) -> AsyncIterator[Callable[[], Awaitable[object]] | None]:
    """What makes the engine drop its running requests' caches, by the path that it takes when it is full."""
    import torch

    from ...rollout.engines.hf.engine import TransformersEngine
    from ...rollout.engines.vllm.engine import VllmEngine

    if isinstance(engine, VllmEngine):
        yield lambda: engine.llm.reset_prefix_cache(reset_running_requests=True)
    elif isinstance(engine, TransformersEngine):
        run = engine.runner.run
        size = (engine.scheduler.rows, engine.scheduler.step_tokens)

        def fail_once(step: object) -> Any:
            engine.runner.run = run
            raise torch.OutOfMemoryError("doctor forces a preemption")

        async def preempt() -> None:
            engine.runner.run = fail_once

        try:
            yield preempt
        finally:
            engine.runner.run = run
        engine.resize(*size)  # it would stay at half its slots for thousands of passes
    else:
        yield None
