"""GRPO on an agent that opens safes with a tool. Only the two marked lines differ from plain TRL.

Run it with `accelerate launch examples/trl_tools.py`. With this model, it has never run.
"""

import random

from datasets import Dataset
from trl import GRPOConfig

from doomcut.rollout.trainers.trl import GRPOTrainer  # 1: in place of TRL's


class Safe:
    """One wrong number jams it for good, but an agent tends to keep trying."""

    def reset(self, code: list[int], **_: object) -> None:
        self.left, self.jammed = list(code), False

    def dial(self, number: int) -> str:
        """Turn the safe's dial.

        Args:
            number: The next number of the code.
        """
        if self.left and (self.jammed or number != self.left[0]):
            self.jammed = True
            return "The dial is stuck."
        self.left = self.left[1:]
        return "Click." if self.left else "The safe is open."

    def get_reward(self) -> float:
        return float(not self.left)


def puzzle(seed: int) -> dict[str, object]:
    rng = random.Random(seed)
    pairs = [(rng.randint(11, 99), rng.randint(11, 99)) for _ in range(3)]
    question = "Open the safe. Dial in turn: " + ", ".join(f"{a}*{b}" for a, b in pairs)
    return {"prompt": [{"role": "user", "content": question}], "code": [a * b for a, b in pairs]}


if __name__ == "__main__":
    trainer = GRPOTrainer(
        model="Qwen/Qwen2.5-0.5B-Instruct",
        args=GRPOConfig(
            "runs/trl-tools",
            num_generations=8,
            per_device_train_batch_size=16,
            gradient_accumulation_steps=4,
            max_completion_length=512,
            max_tool_calling_iterations=8,
            max_steps=200,
            logging_steps=1,
            report_to="wandb",
        ),
        train_dataset=Dataset.from_list([puzzle(seed) for seed in range(1000)]),
        environment_factory=Safe,
        gate={"recall": 0.9},  # 2: optional, since this is the default
    )
    trainer.train()
