"""Traffic for an engine, and what it must answer."""

import asyncio

import numpy as np
import pytest

from doomcut.rollout.engines import Request
from support.models import teacher_forced

TEMPERATURE = 0.7
STOP = frozenset(range(0, 450, 7))


def ask(engine, name, prompt, max_tokens=6, seed=0, stop=STOP, layers=()):
    return engine.generate(Request(name, list(prompt), max_tokens, stop, seed, layers))


async def churn(engine, episodes, layers, longest_prompt):
    """Episodes that share prefixes, join late, leave early, and are aborted between turns or within one."""
    turns, shared = [], np.random.default_rng(0).integers(250, size=30).tolist()

    async def episode(number):
        rng, name = np.random.default_rng(number // 2), f"e{number}"  # pairs share their whole first prompt
        await asyncio.sleep(0.004 * number)
        ids = shared + rng.integers(250, size=rng.integers(1, longest_prompt)).tolist()
        for turn in range(1 + number % 4):
            call = asyncio.ensure_future(
                engine.generate(Request(name, ids, 7, STOP, 100 * number + turn, layers))
            )
            if number % 5 == 2 and turn == 1:
                await asyncio.sleep(0.003)
                break
            generation = await call
            turns.append((ids, generation))
            ids = ids + generation.token_ids + rng.integers(250, size=rng.integers(0, 9)).tolist()
        engine.release(name)

    await asyncio.gather(*map(episode, range(episodes)))
    return turns


def assert_matches_plain_pass(reference, turns, layers, top_k=None):
    for prompt, generation in turns:
        logprobs, states = teacher_forced(reference, prompt + generation.token_ids, TEMPERATURE, top_k)
        assert generation.logprobs == pytest.approx(logprobs[len(prompt) :], abs=1e-4)
        if not layers:
            continue
        expected = states[list(layers), -2]
        error = np.linalg.norm(generation.activations - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert error.max() < 1e-4


ON_CPU = {
    "enforce_eager": True,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
}
"""`engine.options` for the platform in tests/vllm_cpu."""
