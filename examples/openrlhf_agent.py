"""The gate in OpenRLHF: pass this file as `--train.agent_func_path`, with your own agent in `Guess`'s place.

OpenRLHF divides its loss by the tokens that were generated, so its gradient is NOT unbiased with aborts.
These settings remove the other causes of bias:

    --algo.advantage.estimator rloo --reward.clip_range -1000 1000 --algo.kl.init_coef 0
"""

from typing import Any

import torch
from openrlhf.utils.agent import AgentExecutorBase, AgentInstanceBase, MultiTurnAgentExecutor

import doomcut

gate = doomcut.Gate(recall=0.9, guarantee="expected")  # each vLLM engine loads this file, and has its own


class Guess(AgentInstanceBase):
    def __init__(self) -> None:
        self.turns = 0

    async def step(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        self.turns += 1
        right = states["label"].removeprefix("eval ") in states["action_text"].split()
        feedback, done = "" if right else "\nWrong. Try again.\n", right or self.turns == 8
        return {"rewards": torch.tensor(float(right)), "environment_feedback": feedback, "done": done}


class AgentExecutor(AgentExecutorBase):
    async def execute(self, prompt: str, label: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if label.startswith("eval "):  # evaluation comes this way too, so mark its labels
            return await MultiTurnAgentExecutor(Guess).execute(prompt, label, *args, **kwargs)
        episode = doomcut.GatedEpisode(gate, prompt)

        class Gated(Guess):
            async def step(self, states: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
                out = await super().step(states, **kwargs)
                texts = states["action_text"], out["environment_feedback"]
                reward, done = episode.step(*texts, out["rewards"], out["done"])
                return out | {"rewards": torch.as_tensor(reward), "done": done}

        result = await MultiTurnAgentExecutor(Gated).execute(prompt, label, *args, **kwargs)
        episode.finish()  # `max_length` may have ended it
        return result | {"extra_logs": result["extra_logs"] | episode.metrics()}
