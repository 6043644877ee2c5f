"""One on-policy step of Adam for each batch. Every arm has the same learner, which skips what it can."""

from typing import Any, Literal

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from doomcut.rollout import Config
from doomcut.rollout.engines.hf.engine import load_model
from doomcut.rollout.trainers import Batch, grpo_advantages, micro_batches

Advantages = Literal["doomcut", "grpo"]
"""`grpo` divides by each group's standard deviation, and takes a mean over each episode's tokens. A mean over
the batch's tokens instead lets the long failures drown the rest, and learns far less."""

WARM_UP = 8
"""Steps. Adam's first move every weight by the whole rate, which harms the policy."""
TOKENS = 100
CPU_TOKENS, GPU_TOKENS = 1536, 16_384
"""In a micro-batch."""


class Learner:
    def __init__(self, config: Config, rate: float, advantages: Advantages) -> None:
        self.policy: Any = load_model(config.model.name, config.engine.device, "float32")
        self._optimizer = torch.optim.Adam(self.policy.parameters(), rate, fused=True)
        self._schedule = LambdaLR(self._optimizer, lambda step: min(1, (step + 1) / WARM_UP))
        self._kind: Advantages = advantages

    def learn(self, batch: Batch, planned: int) -> int:
        """`planned` is a step's usual count of episodes. Returns the tokens that were read."""
        policy, device = self.policy, self.policy.device
        advantages = grpo_advantages(batch) if self._kind == "doomcut" else self._plain(batch)
        parts = micro_batches(advantages, CPU_TOKENS if device.type == "cpu" else GPU_TOKENS)
        for part in parts:
            ids, credit = (torch.tensor(each[part], device=device) for each in (batch.token_ids, advantages))
            states = policy.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state
            logits = policy.lm_head(states[(mask := credit != 0)[:, 1:]])
            surprise = torch.nn.functional.cross_entropy(logits, ids[mask], reduction="none")
            (surprise @ credit[mask].float() / (planned * TOKENS)).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()
        return sum(advantages[part].size for part in parts)

    def _plain(self, batch: Batch) -> np.ndarray:
        scaled = np.zeros(len(batch))
        for group in np.unique(batch.groups[batch.usable]):
            rewards = batch.rewards[rows := (batch.groups == group) & batch.usable]
            scaled[rows] = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        scaled *= TOKENS / np.maximum(1, batch.loss_mask.sum(axis=1))
        return batch.loss_mask * scaled[:, None]
