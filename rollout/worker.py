"""A rollout worker: one engine, and many episodes at once. It runs as an async Ray actor."""

import asyncio
from dataclasses import dataclass
from typing import Any

from .batching_gate import BatchingGate
from .chat import Chat
from .config import Config
from .episode import Gating, play_episode
from .types import Episode, EpisodeSpec


@dataclass(frozen=True)
class GatePlan:
    """Travels with each episode, so that a restarted worker has nothing to be told again."""

    scorer_name: str | None = None
    layers: tuple[int, ...] = ()
    audit_probability: float = 1.0


def load_chat(config: Config, model_path: str, model: Any) -> Chat:
    from transformers import AutoTokenizer

    eos = model.generation_config.eos_token_id
    enders = frozenset([eos] if isinstance(eos, int) else eos or ())
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    return Chat(tokenizer, config.env.build_prompt(), config.model.template_kwargs, enders)


class RolloutWorker:
    def __init__(self, config: Config, model_path: str, threads: int) -> None:
        # Imported here, because the driver imports this module and has no use for torch.
        import torch
        from transformers.utils.logging import disable_progress_bar

        from .engines.transformers_engine import TransformersEngine, load_model

        torch.set_num_threads(threads)
        disable_progress_bar()
        model = load_model(model_path, config.engine.device, config.model.dtype)
        self._config = config
        self._device: str = model.device.type
        self._chat = load_chat(config, model_path, model)
        self._engine = TransformersEngine(model, config.workers.slots, config.sampling, config.engine)
        self._gating = GatePlan(), Gating()
        self._playing: set[asyncio.Task[Any]] = set()

    async def device(self) -> str:
        return self._device

    async def play(self, spec: EpisodeSpec, plan: GatePlan) -> Episode:
        config, task = self._config, asyncio.current_task()
        assert task is not None
        gating = self._follow(plan)
        self._playing.add(task)
        try:
            return await play_episode(
                spec,
                config.env,
                self._chat,
                self._engine,
                config.limits,
                gating,
                config.workers.episode_timeout,
            )
        finally:
            self._playing.discard(task)

    async def cancel(self) -> None:
        """End every episode in progress; each still returns its record."""
        while self._playing:
            self._playing.pop().cancel()

    def _follow(self, plan: GatePlan) -> Gating:
        if plan != self._gating[0]:
            import ray

            gate = None
            if plan.scorer_name:
                scorer: Any = ray.get_actor(plan.scorer_name)
                gate = BatchingGate(scorer.judge.remote, self._config.gate.timeout)
            self._gating = plan, Gating(gate, plan.layers, plan.audit_probability)
        return self._gating[1]
