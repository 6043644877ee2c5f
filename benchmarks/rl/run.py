"""One training run, for a fixed time, with ungated validations that stay off its clock."""

import itertools
import random
import runpy
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from pydantic import BaseModel

from doomcut import Gate
from doomcut.rollout import Collector, Config, EpisodeSpec, Group, load_config
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.types import Metrics
from doomcut.rollout.runtime.process import collect_garbage_seldom
from doomcut.rollout.trainers import TrainingCollector, make_batch
from doomcut.rollout.types import VALIDATION

from .job import GROUP, config_of, goals_of
from .learner import Advantages, Learner

MOST_DRAWS = 10
"""Of dynamic sampling, in one step."""


class Run(BaseModel, frozen=True):
    policy: str
    settings: tuple[str, ...] = ()
    """As key=value, over the config `small-policy`."""
    advantages: Advantages = "doomcut"
    ppo: str | None = None
    """A file with the class `PPO` of examples/ppo.py, in place of our learner."""
    dynamic: bool = False
    """Whether to draw groups until the batch is full of those whose rewards differ, as DAPO does."""
    token_cap: int | None = None
    rate: float = 2e-4
    episodes: int = 32
    """In a step."""
    seed: int = 0
    goals: int = 100
    seconds: float = 120
    validations: int = 4
    """At even intervals. With 0, the starting policy is validated, and nothing is trained."""
    prompts: int = 4
    """Of each goal, in a validation."""

    def config(self) -> Config:
        return config_of(self.policy, f"seed={self.seed}", *self.settings)

    def tuned(self) -> str:
        cap = f", cap {self.token_cap}" * bool(self.token_cap)
        loss = ", by sequence" * (self.advantages == "grpo_by_sequence")
        return f"rate {self.rate:.2g}, batch {self.episodes}{cap}{loss}"


class Point(BaseModel):
    tokens: float
    """Generated so far, as are the others, and without validation."""
    seconds: float
    reward: float


class Result(BaseModel):
    points: list[Point]
    steps: int
    learnt_tokens: int
    seconds: dict[str, float]
    """By part of the step."""
    metrics: Metrics


def train(run: Run) -> Result:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention makes many, which slow a backward pass on a CPU
    config = run.config()
    tasks, rng, spent = goals_of(config, run.goals), random.Random(run.seed), defaultdict[str, float](float)
    learner = Learner(config, run.rate, run.advantages)
    learner = runpy.run_path(run.ppo)["PPO"](learner.policy, run.rate) if run.ppo else learner
    capped = load_config(config, [f"limits.generated_tokens={run.token_cap or 'null'}"])
    drawn = (task for _ in itertools.count() for task in rng.sample(tasks, len(tasks)))

    @contextmanager
    def timed(part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        spent[part] += time.perf_counter() - started

    with TrainingCollector(capped) as collector, Collector(load_config(config, ["gate.mode=off"])) as judge:
        # A run has one core, and a refit in the background would use another for nothing.
        collector.gate = Gate.load(collector.gate.snapshot(), spawn=inline)

        def validated() -> Point:
            judge.update_weights(learner.policy)
            specs = enumerate(tasks * run.prompts)
            episodes = judge.play(EpisodeSpec(task, n, 0, 10**6 + run.seed, VALIDATION) for n, task in specs)
            reward = np.mean([each.reward for each in episodes if each.reward is not None])
            tokens = collector.metrics().get("total/tokens_generated") or 0
            return Point(tokens=tokens, seconds=sum(spent.values()), reward=float(reward))

        collect_garbage_seldom()
        points, steps, learnt = [] if run.validations else [validated()], 0, 0
        while len(points) < run.validations:
            with timed("collecting"):
                groups = _collect(collector, drawn, run)
            with timed("learning"):
                learnt += learner.learn(make_batch(groups), run.episodes)
            with timed("sending weights"):
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                collector.update_weights(learner.policy)
            steps += 1
            progress = sum(spent.values()) / run.seconds
            if (due := min(run.validations, int(progress * run.validations + 1e-9)) - len(points)) > 0:
                points += [validated()] * due
        return Result(
            points=points, steps=steps, learnt_tokens=learnt, seconds=spent, metrics=collector.metrics()
        )


def _collect(collector: TrainingCollector, drawn: Iterator[str], run: Run) -> list[Group]:
    wanted, mixed = max(1, run.episodes // GROUP), []
    for _ in range(MOST_DRAWS):
        groups = collector.collect(list(itertools.islice(drawn, wanted)), GROUP)
        if not run.dynamic:
            return groups
        # Any groups over the count are kept, since to drop them would only weaken the control.
        mixed += [group for group in groups if len({each.reward for each in group.episodes}) > 1]
        if len(mixed) >= wanted:
            break
    return mixed
