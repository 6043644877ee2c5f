"""PPO with a value head on doomcut's neutral API. Any other trainer plugs in at the five numbered places.

python -m benchmarks.small_policy small-policy
python examples/ppo.py small-policy 20
"""

import random
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from doomcut.rollout import Config, load_config
from doomcut.rollout.trainers import Batch, TrainingCollector, gae, learner_weights, make_batch, micro_batches

TASKS = 32
GROUP = 2
EPOCHS = 2
CLIP = 0.2


class PPO:
    def __init__(self, policy: PreTrainedModel, rate: float) -> None:
        self.policy = policy.eval()
        self.value = torch.nn.Linear(policy.config.hidden_size, 1, device=policy.device)
        torch.nn.init.zeros_(self.value.weight)
        torch.nn.init.zeros_(self.value.bias)
        self.optimizer = torch.optim.Adam(
            [{"params": policy.parameters()}, {"params": self.value.parameters(), "lr": 3e-3}], rate
        )

    def read(self, ids: np.ndarray, mask: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token in the mask: its log-probability, and the value head's output before it."""
        tokens = torch.tensor(ids, device=self.policy.device)
        chosen = torch.tensor(mask, device=self.policy.device)
        states = self.policy.get_decoder()(tokens[:, :-1], use_cache=False).last_hidden_state[chosen[:, 1:]]
        logits = self.policy.lm_head(states)
        logprobs = -torch.nn.functional.cross_entropy(logits, tokens[chosen], reduction="none")
        return logprobs, self.value(states.detach())[:, 0]

    def learn(self, batch: Batch, planned: int, collector: TrainingCollector | None = None) -> int:
        """`planned` is a step's usual count of episodes. Returns the tokens that an epoch reads."""
        # 2. Let the critic add to the gate's forecast. Take corrected advantages, and do not whiten them.
        forecasts = batch.token_forecasts
        own_logprobs = np.zeros(batch.token_ids.shape)
        corrections = np.zeros(batch.token_ids.shape)
        with torch.no_grad():
            for part in micro_batches(batch.loss_mask):
                rows, columns = batch.loss_mask[part].nonzero()
                places = (part[0][rows], columns)
                logprobs, values = self.read(batch.token_ids[part], batch.loss_mask[part])
                own_logprobs[places] = logprobs.cpu()
                corrections[places] = values.cpu()
        if collector:
            collector.compare_logprobs(batch, own_logprobs)  # it warns if the workers run another policy
        advantages, targets = gae(batch, forecasts + corrections, lam=0.95)

        # 3. Leave out the last turns of an episode where they have almost no advantage.
        kept = learner_weights(batch, advantages)
        advantages = advantages * kept
        targets = targets - forecasts
        weights = batch.token_weights * kept
        parts = micro_batches(kept)

        # 4. Weight every other term by `token_weights`, and divide by the tokens that earlier batches had.
        tokens = batch.scale.loss_tokens(planned)
        for _ in range(EPOCHS):
            self.optimizer.zero_grad()
            for part in parts:
                mask = kept[part] > 0
                logprobs, values = self.read(batch.token_ids[part], mask)
                advantage = values.new_tensor(advantages[part][mask])
                target = values.new_tensor(targets[part][mask])
                weight = values.new_tensor(weights[part][mask])
                ratio = (logprobs - values.new_tensor(batch.logprobs[part][mask])).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                value_loss = weight * (values - target) ** 2 / 2
                ((value_loss - gain).sum() / tokens).backward()
            self.optimizer.step()
        return sum(kept[part].size for part in parts)


def train(config: Config, steps: int) -> None:
    ppo = PPO(AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32), 1e-4)
    tasks = list(config.env.task_names())
    with TrainingCollector(config) as collector:
        for step in range(1, steps + 1):
            # 1. Collect. The gate starts in shadow mode, and aborts once it has seen enough.
            batch = make_batch(collector.collect(random.choices(tasks, k=TASKS), GROUP))
            ppo.learn(batch, TASKS * GROUP, collector)

            # 5. Send the weights. With a checkpoint, also call `collector.save`.
            collector.update_weights(ppo.policy)
            metrics = collector.metrics()
            reward = metrics["reward/mean_estimated"]
            saved = metrics["total/saved_fraction_estimated"]
            gap = metrics["sampler/logprob_gap"]
            print(f"step {step}: reward {reward:.3f}, tokens saved so far {saved:.1%}, gap {gap:.4f}")


if __name__ == "__main__":
    train(load_config(sys.argv[1], sys.argv[3:]), steps=int(sys.argv[2]))
