"""GRPO with LoRA on Qwen2.5-7B: GPUs 0 to 3 train, and 4 to 7 generate. It has never run on a GPU."""

from peft import LoraConfig
from trl import GRPOConfig

from doomcut.rollout import load_config
from doomcut.rollout.trainers.trl import GRPOTrainer

if __name__ == "__main__":
    GRPOTrainer(
        model="Qwen/Qwen2.5-7B-Instruct",
        args=GRPOConfig(
            "runs/trl-grpo",
            model_init_kwargs={"dtype": "bfloat16"},
            num_generations=8,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=128,  # 1,024 episodes a step, on 512 slots
            learning_rate=1e-5,
            max_steps=200,
            save_steps=20,
            logging_steps=1,
            report_to="wandb",
        ),
        peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"),
        doomcut=load_config(
            "textcraft-qwen2.5-7b", ["env.split=train", "workers.count=4", "workers.devices=[4,5,6,7]"]
        ),
    ).train()
