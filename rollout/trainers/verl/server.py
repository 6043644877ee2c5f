"""verl's inference server, and an optional observer, as the engine of one episode."""

import uuid
from dataclasses import replace
from typing import Any

from ...config import Config
from ...engines import Generation, Request
from ...runtime.actors import Actor


class ServerEngine:
    """It aborts between turns alone, so it never needs the server's abort, which clears the prefix cache."""

    def __init__(self, client: Any, sampling: dict[str, Any], observer: Actor | None = None) -> None:
        self._client, self._sampling, self._observer = client, sampling, observer
        self._name = uuid.uuid4().hex  # keeps the episode on one replica
        self.steps: list[int] = []
        """The trainer's steps whose weights generated."""
        self.routed_experts: Any = None
        """`[tokens, layers, experts]` of the last request, which spans the whole episode."""

    async def generate(self, request: Request) -> Generation:
        limits = {"max_tokens": request.max_tokens, "stop_token_ids": sorted(request.stop_tokens)}
        output = await self._client.generate(
            request_id=self._name,
            prompt_ids=request.token_ids,
            sampling_params=self._sampling | limits | {"logprobs": True},
        )
        tokens, extra = list(output.token_ids), output.extra_fields
        if output.stop_reason == "aborted" or not tokens:
            raise RuntimeError("verl's server gave up on a reply")
        self.routed_experts = output.routed_experts
        self.steps += [
            step for end in ("min", "max") if (step := extra.get(f"{end}_global_steps")) is not None
        ]
        prefilled = len(request.token_ids) - (extra.get("num_cached_tokens") or 0)
        generation = Generation(
            tokens, list(output.log_probs), tokens[-1] not in request.stop_tokens, prefilled, None
        )
        if not (self._observer and request.layers):
            return generation
        return await self._observer.call("observe", replace(request, episode_id=self._name), generation)

    def release(self, episode_id: str) -> None:
        if self._observer:
            self._observer.send("release", self._name)


class Observer:
    """Runs as an async Ray actor. It holds `workers.slots` episodes at a time, and the others wait."""

    def __init__(self, config: Config, depth: int) -> None:
        from ...engines.observer import load_observer, observe

        self._engine, self._observe = load_observer(config, config.model.name, depth), observe

    async def observe(self, request: Request, generation: Generation) -> Generation:
        return await self._observe(self._engine, request, generation)

    async def release(self, episode_id: str) -> None:
        self._engine.release(episode_id)
