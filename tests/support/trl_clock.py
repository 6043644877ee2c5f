"""The CPU time of training on the example's task, with the gate and without. Run it from tests/."""

import tempfile
import time

import trl
from transformers import PrinterCallback

from doomcut import Gate
from doomcut.rollout.gating.background import inline
from doomcut.rollout.trainers.trl import GRPOTrainer
from support.trl_safes import job, teach

SETTINGS = {"gradient_accumulation_steps": 4, "max_steps": 20, "max_completion_length": 256}
SETTINGS |= {"loss_type": "dr_grpo", "scale_rewards": "none"}


def run(kind, model, folder, seed, **gate):
    """Seconds, generated tokens, and the trainer."""
    trainer = kind(**job(model, folder, seed=seed, **SETTINGS), **gate)
    trainer.remove_callback(PrinterCallback)
    started = time.process_time()
    trainer.train()
    lengths = [point["completions/mean_length"] for point in trainer.state.log_history[:-1]]
    return time.process_time() - started, 64 * sum(lengths), trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = teach(folder, steps=300, thought="Next, I dial.\n")
        for seed in range(2):
            *plain, _ = run(trl.GRPOTrainer, model, folder, seed)
            for guarantee in ("anytime", "expected"):
                gate = Gate(guarantee=guarantee, spawn=inline)  # so that its refits are timed too
                *gated, trainer = run(GRPOTrainer, model, folder, seed, gate=gate)
                metrics = trainer.gate.metrics()
                print(
                    f"seed {seed}, {guarantee}: time x{gated[0] / plain[0]:.2f} of {plain[0]:.0f} s, "
                    f"tokens x{gated[1] / plain[1]:.2f}, {metrics['episodes/aborted']} aborts, "
                    f"success rate {metrics['success/rate_estimated']:.2f}",
                    flush=True,
                )
