"""One rank of a two-rank GRPO run. It writes down what it saw."""

import json
import os
import sys
from pathlib import Path

from trl import GRPOConfig

from doomcut.rollout.trainers import grpo_advantages, make_batch
from doomcut.rollout.trainers.trl import GRPOTrainer
from support.envs import cue_config
from support.models import assert_played_by

model, folder = sys.argv[1:]
seen = {"advantages": [], "expected": [], "inherited": None}


class Recording(GRPOTrainer):
    def _play(self, rows):
        import ray

        rows, episodes = super()._play(rows)
        assert_played_by(self.model, episodes)
        names = self.collector._pool.workers[0].handle.__ray_call__.remote(lambda _: list(os.environ))
        seen["inherited"] = [name for name in ray.get(names) if "RANK" in name or name.startswith("MASTER_")]
        seen["expected"].append(grpo_advantages(make_batch(episodes)).sum(axis=1).tolist())
        return rows, episodes

    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        seen["advantages"].append((output["advantages"] * output["tool_mask"]).sum(1).tolist())
        return output


args = GRPOConfig(
    folder,
    use_cpu=True,
    bf16=False,
    ddp_backend="gloo",
    num_generations=2,
    per_device_train_batch_size=3,
    max_steps=3,
    learning_rate=1e-2,
    report_to="none",
    disable_tqdm=True,
)
trainer = Recording(model, args=args, doomcut=cue_config(model, "ray"))
trainer.train()
seen |= {"uses_ray": "ray" in sys.modules and trainer.collector.next_visit > 0}
seen["weights"] = sum(weight.sum().item() for weight in trainer.model.parameters())
Path(folder, f"rank-{args.process_index}.json").write_text(json.dumps(seen))
