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
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from trl.distributed import DistributedBackend
from trl.generation import vllm_generation
from trl.generation.vllm_generation import VLLMGeneration

from doomcut import Gate
from doomcut.rollout import load_config
from doomcut.rollout.trainers import grpo_advantages, make_batch
from doomcut.rollout.trainers.trl import GRPOTrainer
from support.envs import cue_config
from support.models import assert_played_by
from support.trl_safes import arguments, job, record, record_outcomes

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
        "RAY_worker_niceness": "0",  # as in conftest.py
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


def direction(advantages):
    """Return the advantages without their scale, which must be one for all the ranks."""
    return torch.nn.functional.normalize(torch.tensor(advantages), dim=0).tolist()


def sample(model, prompt):
    """Return a reply's tokens, and the log-probability of each."""
    options = {"max_new_tokens": 4, "do_sample": True, "top_k": 0, "synced_gpus": False}
    made = model.generate(torch.tensor([prompt]), output_scores=True, return_dict_in_generate=True, **options)
    reply = made.sequences[0, len(prompt) :].tolist()
    pairs = zip(made.scores, reply, strict=True)
    return reply, [scores[0].log_softmax(0)[token].item() for scores, token in pairs]


def use_vllm(trainer, mode):
    """Give the trainer TRL's real side of vLLM, with its collective calls, and as yet no engine."""
    client = VLLMGeneration.__new__(VLLMGeneration)
    unused = "temperature top_p top_k min_p repetition_penalty max_completion_length logprobs"
    vars(client).update(dict.fromkeys([*unused.split(), "structured_outputs_regex", "return_sampling_mask"]))
    vars(client).update(accelerator=trainer.accelerator, mode=mode, generation_kwargs={})
    vars(trainer).update(vllm_generation=client, use_vllm=True, vllm_mode=mode, _last_loaded_step=-1)
    trainer.vllm_importance_sampling_mode = "token_mask"
    return client


def serve_like_vllm(trainer):
    """The trainer's model stands in for vLLM's server."""

    def generate(prompts, n, **_):
        replies = [sample(trainer.model, prompt) for prompt in prompts for _ in range(n)]
        return {
            "prompt_ids": prompts,
            "completion_ids": [tokens for tokens, _ in replies],
            "logprobs": [[[each] for each in logprobs] for _, logprobs in replies],
        }

    client = use_vllm(trainer, "server")
    client.sync_weights = lambda: None
    client.vllm_client = SimpleNamespace(generate=generate)


class SleepingEngine:
    """Stands in for a colocated vLLM. It has its own copy of the model, whose weights it loses in sleep."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=worker),
            model_config=SimpleNamespace(max_model_len=2048),
        )

    def load_weights(self, weights):
        self.model.load_state_dict(dict(weights), strict=False)

    def sleep(self, level):
        for weight in self.model.parameters():
            weight.data.zero_()

    def wake_up(self, tags):
        pass

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, **_):
        results = []
        for prompt in prompts:
            tokens, logprobs = sample(self.model, prompt["prompt_token_ids"])
            pairs = zip(tokens, logprobs, strict=True)
            ranked = [{token: SimpleNamespace(rank=1, logprob=logprob)} for token, logprob in pairs]
            reply = SimpleNamespace(token_ids=tokens, logprobs=ranked)
            results.append(SimpleNamespace(**prompt, outputs=[reply]))
        return results


def colocate_like_vllm(trainer, model):
    vllm_generation.SamplingParams = dict
    client = use_vllm(trainer, "colocate")
    vars(client).update(llm=SleepingEngine(model), model=trainer.model, tensor_parallel_size=1)
    vars(client).update(enable_sleep_mode=True, _llm_weights_sleeping=True)
    client._dist = DistributedBackend(trainer.accelerator)
    trainer.args.vllm_enable_sleep_mode = True


def under_fsdp(**trainer_arguments):
    """accelerate's own FSDP2 runs on a CPU, though it would never choose that there."""
    trainer = GRPOTrainer(**trainer_arguments)
    state = AcceleratorState()
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        reshard_after_forward=True,
    )
    trainer.is_fsdp_enabled = True
    return trainer


def sharded(folder, model, gate, tiny_model):
    """Train under FSDP with each generator. Return how many rows each of its calls had, and the log."""
    # Ranks that are out of step then fail, and do not wait for half an hour.
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=100))
    seen = {}
    for generator in ("transformers", "colocate"):
        sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_steps": 4}
        trainer = under_fsdp(**job(model, folder, ddp_backend="gloo", **sizes), gate=gate)
        if generator == "colocate":
            colocate_like_vllm(trainer, model)
        calls = record(trainer, "_generate_single_turn")
        trainer.train()
        assert all(isinstance(weight, DTensor) for weight in trainer.model.parameters())
        seen[generator] = {
            "rows": [sum(len(prompt) > 1 for prompt in given[0]) for given, _ in calls],
            "aborted": trainer.gate.metrics()["episodes/aborted"],
            "log": trainer.state.log_history[-2],
        }

    args = arguments(folder, ddp_backend="gloo", max_steps=2)
    config = load_config(cue_config(tiny_model), ["training.log_all=true"])
    trainer = under_fsdp(model=tiny_model, args=args, doomcut=config)
    trainer.train()
    return seen | {"collector": trainer.state.log_history[-2]}


def own_loop(folder, model, gate_folder, tiny_model):
    """Three steps by transformers, and after a resume, three as by a vLLM server. Then the sharded jobs."""
    first_advantages = []
    gate = Gate.load(gate_folder)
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
        "sharded": sharded(folder, model, gate_folder, tiny_model),
    }


if __name__ == "__main__":
    scenario, folder, *others = sys.argv[1:]
    trainer, seen = globals()[scenario](folder, *others)
    seen["weights"] = sum(weight.sum().item() for weight in trainer.model.parameters())
    Path(folder, f"rank-{trainer.args.process_index}.json").write_text(json.dumps(seen))
