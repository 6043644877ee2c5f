"""PPO with a value head on doomcut's neutral API. Any other trainer plugs in at the four numbered places.

python -m doomcut.scripts.small_policy small-policy
python examples/ppo.py small-policy 20
"""

import random
import sys

import torch
from transformers import AutoModelForCausalLM

from doomcut.rollout import Config, load_config
from doomcut.rollout.trainers import TrainingCollector, gae, make_batch

TASKS, GROUP, EPOCHS, CLIP = 32, 2, 2, 0.2
TOKENS = 50
"""A constant stands in for the count of tokens, which depends on the aborts."""


class ActorCritic(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.value = torch.nn.Linear(self.policy.config.hidden_size, 1)
        torch.nn.init.zeros_(self.value.weight)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token in the mask: its log-probability, and the value of the state before it."""
        states = self.policy.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state[mask[:, 1:]]
        logprobs = -torch.nn.functional.cross_entropy(
            self.policy.lm_head(states), ids[mask], reduction="none"
        )
        return logprobs, self.value(states.detach())[:, 0]


def train(config: Config, steps: int) -> None:
    model, tasks = ActorCritic(config.model.name), list(config.env.task_names())
    optimizer = torch.optim.Adam(
        [{"params": model.policy.parameters()}, {"params": model.value.parameters(), "lr": 3e-3}], 1e-4
    )
    with TrainingCollector(config) as collector:
        for step in range(1, steps + 1):
            # 1. Collect. The gate starts in shadow mode, and aborts once it has seen enough.
            batch = make_batch(collector.collect(random.choices(tasks, k=TASKS), GROUP))
            ids, mask = torch.tensor(batch.token_ids), torch.tensor(batch.loss_mask)

            # 2. Take advantages that are corrected for the aborts, and do not whiten them.
            with torch.no_grad():
                values = torch.zeros(ids.shape).masked_scatter(mask, model(ids, mask)[1])
            arrays = *gae(batch, values.numpy(), lam=0.95), batch.token_weights, batch.logprobs
            advantages, targets, weights, sampled = (torch.tensor(array).float()[mask] for array in arrays)

            # 3. Weight every other term by `token_weights`, and divide by a constant.
            for _ in range(EPOCHS):
                logprobs, values = model(ids, mask)
                ratio = (logprobs - sampled).exp()
                gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
                loss = (weights * (values - targets) ** 2 / 2 - gain).sum() / (len(batch) * TOKENS)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

            # 4. Send the weights. With a checkpoint, also call `collector.save`.
            collector.update_weights(model.policy)
            metrics = collector.metrics()
            reward, saved = metrics["reward/mean_estimated"], metrics["total/saved_fraction_estimated"]
            print(f"step {step}: reward {reward:.3f}, tokens saved so far {saved:.1%}")


if __name__ == "__main__":
    train(load_config(sys.argv[1], sys.argv[3:]), steps=int(sys.argv[2]))
