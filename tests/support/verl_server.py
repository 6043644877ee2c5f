"""What verl's client calls. verl's own server needs a GPU, so the transformers engine generates here."""

import numpy as np
from verl.workers.rollout.replica import TokenOutput

from doomcut.rollout.config import EngineConfig, SamplingConfig
from doomcut.rollout.engines import Request
from doomcut.rollout.engines.hf.engine import TransformersEngine, load_model


class Server:
    def __init__(self, model, routes=False):
        self.engine = TransformersEngine(load_model(model), 256, SamplingConfig(), EngineConfig())
        self.rng, self.routes = np.random.default_rng(0), routes

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        assert sampling_params["logprobs"]
        limit, stop = sampling_params["max_tokens"], frozenset(sampling_params["stop_token_ids"])
        reply = await self.engine.generate(
            Request(request_id, prompt_ids, limit, stop, int(self.rng.integers(2**31)))
        )
        self.engine.release(request_id)
        extra = {"global_steps": 0, "num_cached_tokens": len(prompt_ids) - reply.prefilled_tokens}
        # As vLLM's: a row for each token that went through the model. Each names its own token.
        routes = np.tile(np.array([*prompt_ids, *reply.token_ids[:-1]])[:, None, None], (1, 3, 2))
        return TokenOutput(
            token_ids=reply.token_ids,
            log_probs=reply.logprobs,
            stop_reason="completed",
            extra_fields=extra,
            routed_experts=routes if self.routes else None,
        )
