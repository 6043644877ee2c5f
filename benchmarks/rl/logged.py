"""Trains the tiny policy by plain GRPO, without a gate, and logs every episode with its step."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch

from doomcut.calibration.files import write_atomically
from doomcut.rollout import Episode
from doomcut.rollout.trainers import TrainingCollector, make_batch

from .job import GROUP, config_of, fit_for, goals_of, policy_in
from .learner import Learner

STEPS = 48
STEP_GROUPS = 8
GOALS = 100
RATE = 2e-4


def logged_run(out: Path) -> Path:
    """Return the file of logs, which is made now unless the folder has it."""
    file = out / "tiny_policy.jsonl"
    if file.exists():
        return file
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention makes many, which slow a backward pass on a CPU
    size = fit_for([])
    config = config_of(
        policy_in(out, size), *size.settings, "limits.turns=12", "runtime=local", "gate.mode=off"
    )
    goals = goals_of(config, GOALS)
    rng = random.Random(0)
    drawn = (goal for _ in itertools.count() for goal in rng.sample(goals, len(goals)))
    learner = Learner(config, RATE, "grpo")
    lines = []
    with TrainingCollector(config) as collector:
        for step in range(STEPS):
            groups = collector.collect(list(itertools.islice(drawn, STEP_GROUPS)), GROUP)
            lines += [json.dumps(_record(episode, step)) for group in groups for episode in group.episodes]
            learner.learn(make_batch(groups), STEP_GROUPS * GROUP)
            collector.update_weights(learner.policy)
    write_atomically(file, "".join(f"{line}\n" for line in lines).encode())
    return file


def _record(episode: Episode, step: int) -> dict[str, Any]:
    messages: list[Any] = [{"role": "user", "content": episode.first_observation}]
    for turn in episode.steps:
        reply, *answers = turn.messages()
        messages += [{**reply, "usage": {"completion_tokens": turn.tokens}}, *answers]
    return {
        "task": episode.spec.task,
        "step": step,
        "group": episode.spec.visit,
        "sample": episode.spec.sample,
        "reward": episode.reward,
        "messages": messages,
    }
