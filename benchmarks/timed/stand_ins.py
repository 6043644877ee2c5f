"""Stands in for the three things that TRL's `AsyncGRPOTrainer` needs a GPU for.

They are vLLM's server, the transfer of weights to it, and the kernel of flash attention.
"""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from aiohttp import web
from trl.trainer import async_grpo_trainer

from doomcut.rollout.runtime.actors import LoopThread

Reply = list[tuple[int, float]]
"""Each token, with its log-probability."""
Weights = Iterable[tuple[str, torch.Tensor]]


@contextmanager
def serving(generate: Callable[[list[int]], Awaitable[Reply]]) -> Generator[str]:
    """Answer TRL's requests on a loopback port, from a thread of its own, and yield the server's URL."""

    async def complete(request: web.Request) -> web.Response:
        reply = await generate((await request.json())["prompt"])
        logprobs = {
            "token_logprobs": [logprob for _, logprob in reply],
            "top_logprobs": [{f"token_id:{token}": logprob} for token, logprob in reply],
        }
        choice = {"token_ids": [token for token, _ in reply], "logprobs": logprobs}
        return web.json_response({"choices": [choice]})

    async def describe(_: web.Request) -> web.Response:
        return web.json_response({"world_size": 1, "data": []})

    async def report_load(_: web.Request) -> web.Response:
        return web.Response(text="vllm:kv_cache_usage_perc{} 0.5\nvllm:num_requests_waiting{} 0\n")

    async def start() -> web.AppRunner:
        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        app.router.add_get("/metrics", report_load)
        app.router.add_get("/v1/models", describe)
        app.router.add_get("/get_world_size", describe)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    thread = LoopThread()
    runner = thread.submit(start()).result()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), thread.loop).result()
        thread.close()


@contextmanager
def without_gpu(send_weights: Callable[[Weights], None] = lambda _: None) -> Generator[None]:
    """Let the trainer be built and trained on a CPU. Each update's weights go to `send_weights`."""
    idle = dict.fromkeys(("init_weight_transfer", "pause", "resume", "destroy"), lambda: None)
    transfer = SimpleNamespace(send_weights=send_weights, **idle)
    kernel = SimpleNamespace(flash_attn_varlen_func=_attention)
    with (
        patch.object(async_grpo_trainer, "WeightTransferClient", lambda **_: transfer),
        patch.object(async_grpo_trainer, "_flash_attn", lambda: kernel),
        patch.object(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None),  # it asks CUDA
    ):
        yield


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float | None,
    **_: Any,
) -> torch.Tensor:
    """All three are `[tokens, heads, width]`, in segments. A segment's queries are its last keys."""
    outputs = []
    for own, seen in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        query = queries[slice(*own)].transpose(0, 1)
        key = keys[slice(*seen)].transpose(0, 1)
        value = values[slice(*seen)].transpose(0, 1)
        causal = torch.ones(query.size(1), key.size(1), dtype=torch.bool).tril(key.size(1) - query.size(1))
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, causal, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)
