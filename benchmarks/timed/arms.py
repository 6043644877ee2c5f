"""Runs one of TRL's real trainers on a simulated job, and measures its time and its gradient's quality."""

import asyncio
import heapq
import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, DataCollatorForRollout
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from doomcut.rollout.trainers import trl as gated

from ..pool_job import GROUP_SIZE
from .agent import PROMPT, Agent, Job, make_tokenizer
from .stand_ins import Reply, serving, without_gpu

SLOTS = 32
"""The server generates a token for each of so many replies in a pass. Further requests wait."""
ROLLOUTS = 48
"""The asynchronous trainer keeps so many in flight, so that a slot never waits for a tool."""
STEP_EPISODES = 64
"""A synchronous step has so many, and an asynchronous one about half as many."""
LOGPROB = -5.6
"""About that of any token under the untrained model."""


class Arm(NamedTuple):
    is_async: bool
    is_gated: bool = False
    turn_cap: int | None = None


@dataclass
class Result:
    seconds: float = 0.0
    generated: int = 0
    signals: Counter[int] = field(default_factory=Counter)
    """By group: the gradient for the logit of its task's chance of success, as if the first turn decided."""
    noise: float = 0.0
    """The sum of every trained token's squared advantage."""
    dropped_as_stale: float = 0.0
    verdict: dict[str, float | None] = field(default_factory=dict)

    @property
    def signal(self) -> float:
        return self.signals.total()

    @property
    def relative_error(self) -> float:
        """The standard error of `seconds_for_signal`, from the luck of the groups, as a share of it."""
        signals = list(self.signals.values())
        return 2 * float(np.std(signals)) * math.sqrt(len(signals)) / self.signal

    @property
    def seconds_for_signal(self) -> float:
        """The squared signal over the noise grows in proportion to the episodes, and so to the time."""
        return self.seconds * self.noise / self.signal**2


class _Meter(TrainerCallback):
    def __init__(self, job: Job, agent: Agent) -> None:
        self.result = Result()
        self._job = job
        self._agent = agent
        self._started = 0.0

    def add_row(self, prompt: list[int], advantages: np.ndarray) -> None:
        """Count a row that is trained on, given all before its first sampled token, and their advantages."""
        self.result.noise += float(np.square(advantages).sum())
        if len(advantages) and self._agent.turn_at(prompt) == 1:
            number = self._agent.number_in(prompt)
            surprise = self._job.episodes[number].success - self._job.chances[number]
            self.result.signals[number // GROUP_SIZE] += advantages[0].item() * surprise

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.result.seconds = time.perf_counter() - self._started
        self.result.generated = self._agent.generated


def run(arm: Arm, job: Job, *, passes: int, pass_seconds: float) -> Result:
    """Train for so many passes over the job's tasks. `pass_seconds` is the time of the server's pass."""
    torch.set_num_threads(1)
    tokenizer = make_tokenizer()
    agent = Agent(job, tokenizer)
    meter = _Meter(job, agent)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig.from_dict(shape | {"vocab_size": len(tokenizer), "max_position_embeddings": 2**15})
    config.eos_token_id = tokenizer.eos_token_id
    rows = [{"task": task, "prompt": [{"role": "user", "content": PROMPT}]} for task in job.numbers]
    arguments = {
        "model": LlamaForCausalLM(config),
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(rows),
        "environment_factory": job.environment,
    }
    if arm.is_gated:
        arguments["gate"] = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "num_train_epochs": passes,
            "num_generations": GROUP_SIZE,
            "max_tool_calling_iterations": None if arm.turn_cap is None else arm.turn_cap - 1,
            "max_completion_length": 2**14,
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        train = _train_asynchronously if arm.is_async else _train_synchronously
        trainer = train(arguments, settings, agent=agent, meter=meter, pass_seconds=pass_seconds)
    log = trainer.state.log_history
    meter.result.dropped_as_stale = sum(point.get("sample/dropped_stale_count") or 0 for point in log)
    if arm.is_gated:
        meter.result.verdict = trainer.gate.verdict().metrics()
    return meter.result


def _train(trainer: Any, meter: _Meter) -> Any:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(meter)  # after TRL's own, so that the start of its rollout process is not timed
    trainer.train()
    return trainer


def _train_asynchronously(
    arguments: dict[str, Any], settings: dict[str, Any], *, agent: Agent, meter: _Meter, pass_seconds: float
) -> Any:
    slots = asyncio.Semaphore(SLOTS)
    collate = DataCollatorForRollout.torch_call

    async def generate(prompt: list[int]) -> Reply:
        async with slots:
            reply = agent.reply(prompt)
            await asyncio.sleep(len(reply) * pass_seconds)
        return [(token, LOGPROB) for token in reply]

    def collate_and_count(collator: Any, examples: Any) -> Any:
        for sample in (sample for row in examples[0] for sample in row.samples):
            sampled = np.flatnonzero(sample["completion_mask"])
            prompt = sample["input_ids"][: sampled[0]].tolist()
            meter.add_row(prompt, np.full(len(sampled), sample["advantage"]))
        return collate(collator, examples)

    job: Job = arguments["environment_factory"].__self__
    # Each turn brings 9 tokens of the template.
    lengths = [sum(episode.tokens) + 9 * len(episode.tokens) + 20 for episode in job.episodes]
    token_budget = max(max(lengths), round(GROUP_SIZE * np.mean(lengths)))
    with (
        serving(generate) as url,
        without_gpu(),
        patch.object(DataCollatorForRollout, "torch_call", collate_and_count),
    ):
        args = AsyncGRPOConfig(
            **settings,
            vllm_server_base_url=url,
            max_concurrent_rollouts=ROLLOUTS,
            token_budget=token_budget,
            gradient_accumulation_steps=math.ceil(STEP_EPISODES / 2 * np.mean(lengths) / token_budget),
        )
        kind = gated.AsyncGRPOTrainer if "gate" in arguments else AsyncGRPOTrainer
        return _train(kind(args=args, **arguments), meter)


def _train_synchronously(
    arguments: dict[str, Any], settings: dict[str, Any], *, agent: Agent, meter: _Meter, pass_seconds: float
) -> Any:
    args = GRPOConfig(
        **settings,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=STEP_EPISODES // GROUP_SIZE,
    )
    kind = gated.GRPOTrainer if "gate" in arguments else GRPOTrainer
    trainer: Any = kind(args=args, **arguments)
    generate_and_score = trainer._generate_and_score_completions

    def generate_turn(prompts: list[list[int]], *_: Any, **__: Any) -> Any:
        replies = [agent.reply(prompt) for prompt in prompts]
        time.sleep(_passes([len(reply) for reply in replies]) * pass_seconds)
        return replies, None, None

    def generate_and_count(rows: Any) -> Any:
        batch = generate_and_score(rows)
        sampled = (batch["completion_mask"] * batch["tool_mask"]).bool()
        advantages = batch["advantages"].reshape(len(sampled), -1).expand_as(sampled)
        for prompt, own, values in zip(batch["prompt_ids"], sampled, advantages, strict=True):
            meter.add_row(prompt.tolist(), values[own].numpy())
        return batch

    trainer._generate_single_turn = generate_turn
    trainer._generate_and_score_completions = generate_and_count
    return _train(trainer, meter)


def _passes(lengths: Sequence[int]) -> int:
    """Return the passes until the last of these replies has ended, if each takes the first free slot."""
    ends = [0] * SLOTS
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)
