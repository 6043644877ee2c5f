"""Two real ranks of a GRPO run on a CPU. As a script, it is one of them, and writes down what it saw."""

import json
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
from trl.generation.vllm_generation import VLLMGeneration

from doomcut import Gate
from doomcut.rollout.trainers import grpo_advantages, make_batch
from doomcut.rollout.trainers.trl import GRPOTrainer
from support.envs import cue_config
from support.models import assert_played_by
from support.trl_safes import arguments, job, record_outcomes

PATIENCE = 8
"""Seconds, in place of `ddp_timeout`, which would also limit the wait for a rank's imports."""


def launch(scenario, folder, *others):
    """What each rank saw."""
    # As under torchrun, but with a store that listens on loopback alone.
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    variables |= {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    script = [sys.executable, "-m", "support.two_ranks", scenario, folder, *others]
    ranks = [subprocess.Popen(script, env=variables | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    del store
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


def collecting(folder, model):
    seen = {"advantages": [], "expected": [], "inherited": None}

    class Recording(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            seconds = PATIENCE if self.state.global_step == 1 else 400
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
            output = super()._generate_and_score_completions(inputs)
            seen["advantages"].append(output["advantages"].sum(1).tolist())
            return output

    args = arguments(folder, ddp_backend="gloo", per_device_train_batch_size=3)
    trainer = Recording(model, args=args, doomcut=cue_config(model, "ray"))
    take = trainer.collector.take

    def take_slowly(**options):
        import ray

        if trainer.state.global_step == 1:
            time.sleep(PATIENCE + 2)  # as for an environment that hangs
        groups = take(**options)
        episodes = [episode for group in groups for episode in group.episodes]
        assert_played_by(trainer.model, episodes)
        worker = trainer.collector.pool.workers[0].handle
        names = ray.get(worker.__ray_call__.remote(lambda _: list(os.environ)))
        seen["inherited"] = [name for name in names if "RANK" in name or name.startswith("MASTER_")]
        seen["expected"].append(grpo_advantages(make_batch(episodes)).sum(axis=1).tolist())
        return groups

    trainer.collector.take = take_slowly
    trainer.train()
    return trainer, seen | {"uses_ray": "ray" in sys.modules and trainer.collector.next_visit > 0}


def serve_like_vllm(trainer):
    """TRL's real client side of vLLM's server mode, with its collective calls. The model is the server."""

    def generate(prompts, n, **_):
        replies, logprobs, end = [], [], trainer.processing_class.eos_token_id
        for prompt in (prompt for prompt in prompts for _ in range(n)):
            options = {"max_new_tokens": 4, "do_sample": True, "top_k": 0, "eos_token_id": end}
            made = trainer.model.generate(
                torch.tensor([prompt]), output_scores=True, return_dict_in_generate=True, **options
            )
            replies.append(made.sequences[0, len(prompt) :].tolist())
            pairs = zip(made.scores, replies[-1], strict=True)
            logprobs.append([[scores[0].log_softmax(0)[token].item()] for scores, token in pairs])
        return {"prompt_ids": prompts, "completion_ids": replies, "logprobs": logprobs}

    client = trainer.vllm_generation = VLLMGeneration.__new__(VLLMGeneration)
    unused = (
        "temperature top_p top_k min_p repetition_penalty max_completion_length logprobs generation_kwargs"
    )
    vars(client).update(dict.fromkeys([*unused.split(), "structured_outputs_regex", "return_sampling_mask"]))
    client.accelerator, client.mode, client.sync_weights = trainer.accelerator, "server", lambda: None
    client.vllm_client = SimpleNamespace(generate=generate)
    trainer.use_vllm, trainer.vllm_mode, trainer._last_loaded_step = True, "server", -1
    trainer.vllm_importance_sampling_mode = "token_mask"


def own_loop(folder, model, gate):
    """Three steps by transformers, and after a resume, three as by a vLLM server."""
    first_advantages = []
    gate = Gate.load(gate)
    closed = record_outcomes(gate)

    class Recording(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            first_advantages.append(output["advantages"][:, 0].tolist())
            return output

    options = {
        "ddp_backend": "gloo",
        "per_device_train_batch_size": 10,
        "save_strategy": "steps",
        "save_steps": 3,
    }
    Recording(**job(model, folder, **options), gate=gate).train()
    trainer = Recording(**job(model, folder, max_steps=6, **options), gate=gate)
    serve_like_vllm(trainer)
    trainer.train(resume_from_checkpoint=True)
    return trainer, {
        "first_advantages": first_advantages,
        "outcomes": [[vars(outcome) for outcome in outcomes] for outcomes in closed],
        "metrics": gate.metrics(),
        "log": trainer.state.log_history[-2],
    }


if __name__ == "__main__":
    scenario, folder, *others = sys.argv[1:]
    trainer, seen = globals()[scenario](folder, *others)
    seen["weights"] = sum(weight.sum().item() for weight in trainer.model.parameters())
    Path(folder, f"rank-{trainer.args.process_index}.json").write_text(json.dumps(seen))
