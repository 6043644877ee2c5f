"""verl's inference server, and an optional observer, as the engine of one episode."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...config import Config
from ...engines import Generation, Request
from ...runtime.actors import Actor

_GAVE_UP = ("aborted", "abort")
"""What verl's servers say of a reply that they cut off themselves. The second is SGLang's."""


class ServerEngine:
    """Aborts come between turns, so we never call the server's abort, which clears the prefix cache."""

    def __init__(
        self, client: Any, sampling_params: dict[str, Any], observer: Actor | None, *, caches: bool
    ) -> None:
        """`caches` says whether the server keeps a prefix cache."""
        self._client = client
        self._sampling_params = sampling_params
        self._observer = observer
        self._caches = caches
        self._computed: list[int] = []  # the tokens that went through the model for the last reply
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
        if output.stop_reason in _GAVE_UP or not token_ids:
            raise RuntimeError("verl's server gave up on a reply")
        self.routed_experts = output.routed_experts
        for key in ("min_global_steps", "max_global_steps"):
            if output.extra_fields.get(key) is not None:
                self.weight_steps.append(output.extra_fields[key])
        generation = Generation(
            token_ids=token_ids,
            logprobs=list(output.log_probs),
            cut_off=token_ids[-1] not in request.stop_tokens,
            prefilled_tokens=len(request.token_ids) - self._cached_tokens(request.token_ids, output),
            activations=None,
        )
        self._computed = [*request.token_ids, *token_ids[:-1]]
        if self._observer is None or not request.layers:
            return generation
        return await self._observer.call("observe", replace(request, episode_id=self._request_id), generation)

    def release(self, episode_id: str) -> None:
        if self._observer:
            self._observer.send("release", self._request_id)

    def _cached_tokens(self, prompt: Sequence[int], output: Any) -> int:
        reported = output.extra_fields.get("num_cached_tokens")
        if reported is not None:
            return reported
        if not self._caches:
            return 0
        # verl reports no count for SGLang or TensorRT-LLM. Counting the whole history again at each turn
        # would overstate what aborts save, so the episode's own earlier tokens are taken to be cached.
        cached = 0
        for new, old in zip(prompt[:-1], self._computed, strict=False):  # the last is always computed
            if new != old:
                break
            cached += 1
        return cached


def keeps_prefix_cache(rollout: Any) -> bool:
    """Return whether the server that verl's `rollout` config starts has a prefix cache."""
    if rollout.name == "sglang":  # verl does not pass `enable_prefix_caching` on to it
        options = rollout.engine_kwargs.get("sglang") or {}
        return not options.get("disable_radix_cache")
    return rollout.enable_prefix_caching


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
