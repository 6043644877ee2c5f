"""verl's inference server, and an optional observer, as the engine of one episode."""

import uuid
from dataclasses import replace
from typing import Any

from ...config import Config
from ...engines import Generation, Request
from ...runtime.actors import Actor


class ServerEngine:
    """Aborts come between turns, so we never call the server's abort, which clears the prefix cache."""

    def __init__(self, client: Any, sampling_params: dict[str, Any], observer: Actor | None) -> None:
        self._client = client
        self._sampling_params = sampling_params
        self._observer = observer
        self._request_id = uuid.uuid4().hex  # one id for all the turns keeps them on one replica
        self.weight_steps: list[int] = []
        """The training steps whose weights wrote the replies."""
        self.routed_experts: Any = None
        """`[tokens, layers, experts]` of the last request, which spans the whole episode."""

    async def generate(self, request: Request) -> Generation:
        sampling_params = self._sampling_params | {
            "max_tokens": request.max_tokens,
            "stop_token_ids": sorted(request.stop_tokens),
            "logprobs": True,
        }
        output = await self._client.generate(
            request_id=self._request_id, prompt_ids=request.token_ids, sampling_params=sampling_params
        )
        token_ids = list(output.token_ids)
        if output.stop_reason == "aborted" or not token_ids:
            raise RuntimeError("verl's server gave up on a reply")
        self.routed_experts = output.routed_experts
        for key in ("min_global_steps", "max_global_steps"):
            if output.extra_fields.get(key) is not None:
                self.weight_steps.append(output.extra_fields[key])
        generation = Generation(
            token_ids=token_ids,
            logprobs=list(output.log_probs),
            cut_off=token_ids[-1] not in request.stop_tokens,
            prefilled_tokens=len(request.token_ids) - (output.extra_fields.get("num_cached_tokens") or 0),
            activations=None,
        )
        if self._observer is None or not request.layers:
            return generation
        return await self._observer.call("observe", replace(request, episode_id=self._request_id), generation)

    def release(self, episode_id: str) -> None:
        if self._observer:
            self._observer.send("release", self._request_id)


class Observer:
    """An async Ray actor that computes hidden states. It holds `workers.slots` episodes, and others wait."""

    def __init__(self, config: Config, depth: int) -> None:
        # Only this process needs transformers' models, while every process of verl's imports this module.
        from ...engines.observer import load_observer, observe

        self._engine = load_observer(config, config.model.name, depth)
        self._observe = observe

    async def observe(self, request: Request, generation: Generation) -> Generation:
        return await self._observe(self._engine, request, generation)

    async def release(self, episode_id: str) -> None:
        self._engine.release(episode_id)
