"""Jobs for TRL's `AsyncGRPOTrainer` on a CPU. The toy model of the safes answers in vLLM's place."""

import os
import random
from collections import Counter
from contextlib import contextmanager
from functools import cache

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from benchmarks.timed.stand_ins import serving, without_gpu
from support.trl_safes import PUZZLES, Safe

EVENTS = "DOOMCUT_TEST_EVENTS"


def note(event):
    """The rollout process tells the test what happened there."""
    with open(os.environ[EVENTS], "a") as file:
        file.write(f"{event}\n")


class Sandbox(Safe):
    closed = False

    def reset(self, **row):
        assert not self.closed
        super().reset(**row)

    def get_reward(self):
        assert not self.closed
        note("scored")
        return super().get_reward()

    def _close(self):
        self.closed = True
        note("closed")


def tidy(completions, code, **_):
    assert len(completions) == len(code)
    assert all(completion[-1]["role"] == "assistant" for completion in completions)
    return [0.0] * len(completions)


class OwnLoop(AsyncRolloutLoop):
    """A user's loop, which never runs one of the puzzles."""

    def filter_prompt(self, row_index, row, epoch):
        return row["code"] != PUZZLES[2]["code"]


class Sampler:
    """Its nth reply to a prompt is the same in every run, as long as the weights are."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.asked = Counter()
        self.updates = 0
        self.next_logprobs = cache(self.next_logprobs)

    @torch.no_grad()
    def next_logprobs(self, ids):
        return self.model(torch.tensor([ids])).logits[0, -1].log_softmax(0)

    async def generate(self, prompt):
        ids = tuple(prompt)
        self.asked[ids] += 1
        rng = random.Random(f"{ids}{self.asked[ids]}")
        reply = []
        while len(reply) < 4 and (not reply or ids[-1] != self.model.config.eos_token_id):
            logprobs = self.next_logprobs(ids)
            [token] = rng.choices(range(len(logprobs)), logprobs.exp().tolist())
            reply.append((token, logprobs[token].item()))
            ids += (token,)
        return reply

    def receive(self, weights):
        """The tests' learning rate is 0, so the weights need not be loaded."""
        assert dict(weights).keys() == dict(self.model.named_parameters()).keys()
        self.updates += 1


@contextmanager
def job(model, folder, rows=PUZZLES * 8, **changes):
    """Yield the arguments of a trainer, TRL's or ours, and the sampler that serves it."""
    sampler = Sampler(model)
    with serving(sampler.generate) as url, without_gpu(sampler.receive):
        settings = {
            "vllm_server_base_url": url,
            "num_generations": 4,
            "max_concurrent_rollouts": 8,
            "max_tool_calling_iterations": 6,
            "token_budget": 512,
            "learning_rate": 0,
            "max_steps": 12,
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        arguments = {
            "model": model,
            "args": AsyncGRPOConfig(str(folder), **settings | changes),
            "train_dataset": Dataset.from_list(rows),
            "environment_factory": Sandbox,
        }
        yield arguments, sampler
