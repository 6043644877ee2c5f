"""What one would use without doomcut's engines, behind the engine contract, so that the same loop plays them.

Neither computes log-probabilities or activations, which is in their favour.
"""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from doomcut.rollout import Config, Episode, EpisodeSpec
from doomcut.rollout.agent.chat import Chat
from doomcut.rollout.agent.episode import run_episode
from doomcut.rollout.engines import Engine, Generation, Request

PAGE_TOKENS = 32
"""Small enough for short prompts to share pages between turns."""


def generation_config(config: Config, chat: Chat) -> GenerationConfig:
    sampling, stop = config.sampling, sorted(chat.stop_tokens)
    return GenerationConfig(
        do_sample=True,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        repetition_penalty=1.0,
        max_new_tokens=config.limits.reply_tokens,
        eos_token_id=stop,
        pad_token_id=stop[0],
    )


def _generation(request: Request, tokens: list[int]) -> Generation:
    """The reply without the padding after its stop token."""
    stops = [index for index, token in enumerate(tokens) if token in request.stop_tokens]
    reply = tokens[: stops[0] + 1] if stops else tokens
    return Generation(reply, [0.0] * len(reply), not stops, len(request.token_ids), None)


class LockstepEngine:
    """One `model.generate` call for each round of a batch. Episodes that have ended leave the batch."""

    def __init__(self, model: Any, generation: GenerationConfig, episodes: int) -> None:
        self._model, self._generation, self._alive = model, generation, episodes
        self._waiting: list[tuple[Request, asyncio.Future[Generation]]] = []

    async def generate(self, request: Request) -> Generation:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        self._round()
        return await future

    def release(self, episode_id: str) -> None:
        self._alive -= 1
        self._round()

    def _round(self) -> None:
        if not self._waiting or len(self._waiting) < self._alive:
            return
        waiting, self._waiting = self._waiting, []
        width = max(len(request.token_ids) for request, _ in waiting)
        ids, mask = torch.zeros(2, len(waiting), width, dtype=torch.long, device=self._model.device)
        for row, (request, _) in enumerate(waiting):
            ids[row, -len(request.token_ids) :] = torch.tensor(request.token_ids)
            mask[row, -len(request.token_ids) :] = 1
        with torch.inference_mode():
            output = self._model.generate(ids, attention_mask=mask, generation_config=self._generation)
        for (request, future), tokens in zip(waiting, output[:, width:].tolist(), strict=True):
            future.set_result(_generation(request, tokens))


class ContinuousEngine:
    """transformers' own continuous batching, with its prefix cache."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._numbers = itertools.count()

    async def generate(self, request: Request) -> Generation:
        name, future = str(next(self._numbers)), asyncio.get_running_loop().create_future()
        self._manager.register_result_handler(name, future.set_result)
        self._manager.add_request(request.token_ids, name)
        output = await future
        if output.error:
            raise RuntimeError(output.error)
        return _generation(request, output.generated_tokens)

    def release(self, episode_id: str) -> None:
        """It keeps nothing for an episode."""


@contextmanager
def continuous_engine(model: Any, config: Config, chat: Chat) -> Iterator[ContinuousEngine]:
    batching = ContinuousBatchingConfig(page_size=PAGE_TOKENS, max_batch_tokens=512, max_memory_percent=0.2)
    with model.continuous_batching_context_manager(
        generation_config(config, chat), continuous_batching_config=batching
    ) as manager:
        yield ContinuousEngine(manager)


def play_batch(specs: list[EpisodeSpec], config: Config, chat: Chat, engine: Engine) -> list[Episode]:
    async def play() -> list[Episode]:
        return await asyncio.gather(*(run_episode(s, config.env, chat, engine, config.limits) for s in specs))

    return asyncio.run(play())
