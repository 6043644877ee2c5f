"""One training run, to a budget of tokens, with ungated validations that stay off its clock."""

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
from doomcut.rollout.gating.background import import_fitters, inline
from doomcut.rollout.gating.types import Metrics
from doomcut.rollout.runtime.process import collect_garbage_seldom
from doomcut.rollout.trainers import TrainingCollector, make_batch
from doomcut.rollout.types import VALIDATION

from .job import GROUP, config_of, goals_of
from .learner import Advantages, Learner

MOST_DRAWS = 10
"""Dynamic sampling draws at most so many batches in one step."""
VALIDATION_SLOTS = 128
VALIDATION_SEEDS = 10**6
"""A validation's seed is this plus its run's, so that it shares no prompt with training."""
PARTS = ("collecting", "learning", "sending weights")


class Run(BaseModel, frozen=True):
    policy: str
    source: str = "small-policy"
    """A config's name or path."""
    settings: tuple[str, ...] = ()
    """As key=value, over that config."""
    advantages: Advantages = "doomcut"
    ppo: str | None = None
    """A file with the class `PPO` of examples/ppo.py, in place of our learner."""
    dynamic: bool = False
    """Whether to draw groups until the batch is full of those whose rewards differ, as DAPO does."""
    token_cap: int | None = None
    rate: float = 2e-4
    episodes: int = 64
    """In a step."""
    seed: int = 0
    goals: int = 100
    tokens: int = 1_000_000
    """The budget. It counts every token that the model computes: generated, prefilled or trained on."""
    validations: int = 4
    """At even shares of the budget. With 0, the starting policy is validated, and nothing is trained."""
    prompts: int = 4
    """Of each goal, in a validation."""

    def config(self) -> Config:
        return config_of(self.policy, f"seed={self.seed}", *self.settings, source=self.source)

    def tuned(self) -> str:
        words = [f"rate {self.rate:.2g}", f"batch {self.episodes}"]
        if self.token_cap:
            words.append(f"cap {self.token_cap}")
        return ", ".join(words)


class Point(BaseModel):
    """A validation's reward, with what training had spent by then."""

    generated: int = 0
    seconds: float = 0
    reward: float


class Result(BaseModel):
    points: list[Point]
    steps: int = 0
    tokens: dict[str, int] = {}
    """By kind: `generated`, `prefilled` and `trained`."""
    seconds: dict[str, float] = {}
    """By part of the step."""
    metrics: Metrics = {}


def train(run: Run) -> Result:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp attention makes many, which slow a backward pass on a CPU
    import_fitters()  # like torch's own, these imports are no part of a step
    config = run.config()
    capped = load_config(config, [f"limits.generated_tokens={run.token_cap or 'null'}"])
    ungated = load_config(config, ["gate.mode=off", f"workers.slots={VALIDATION_SLOTS}"])
    goals = goals_of(config, run.goals)

    with TrainingCollector(capped) as collector, Collector(ungated) as validator:
        trainer = _Trainer(run, collector, goals)
        collect_garbage_seldom()
        if not run.validations:
            return Result(points=[Point(reward=_mean_reward(validator, goals, run))])
        points = []
        for number in range(1, run.validations + 1):
            while sum(trainer.tokens.values()) < run.tokens * number / run.validations:
                trainer.step()
            validator.update_weights(trainer.learner.policy)
            point = Point(
                generated=trainer.tokens["generated"],
                seconds=sum(trainer.seconds.values()),
                reward=_mean_reward(validator, goals, run),
            )
            points.append(point)
        return Result(
            points=points,
            steps=trainer.steps,
            tokens=trainer.tokens,
            seconds=trainer.seconds,
            metrics=collector.metrics(),
        )


def _mean_reward(validator: Collector, goals: list[str], run: Run) -> float:
    seed = VALIDATION_SEEDS + run.seed
    specs = [EpisodeSpec(goal, visit, 0, seed, VALIDATION) for visit, goal in enumerate(goals * run.prompts)]
    return float(np.mean([each.reward for each in validator.play(specs) if each.reward is not None]))


class _Trainer:
    """Takes steps of training, and counts their tokens and seconds."""

    def __init__(self, run: Run, collector: TrainingCollector, goals: list[str]) -> None:
        self.steps = 0
        self.tokens: dict[str, int] = defaultdict(int)
        self.seconds: dict[str, float] = defaultdict(float)
        self.learner = Learner(collector.config, run.rate, run.advantages)
        if run.ppo:
            self.learner = runpy.run_path(run.ppo)["PPO"](self.learner.policy, run.rate)
        self._run = run
        self._collector = collector
        # A run has one core, and its refits must count on its own clock.
        collector.gate = Gate.load(collector.gate.snapshot(), spawn=inline)
        rng = random.Random(run.seed)
        self._goals = (goal for _ in itertools.count() for goal in rng.sample(goals, len(goals)))

    def step(self) -> None:
        with self._timed("collecting"):
            groups = self._mixed_groups() if self._run.dynamic else self._groups()
        with self._timed("learning"):
            self.tokens["trained"] += self.learner.learn(make_batch(groups), self._run.episodes)
        with self._timed("sending weights"):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self._collector.update_weights(self.learner.policy)
        self.steps += 1

    def _groups(self) -> list[Group]:
        goals = list(itertools.islice(self._goals, self._run.episodes // GROUP))
        groups = self._collector.collect(goals, GROUP)
        for group in groups:
            for episode in group.episodes:
                self.tokens["generated"] += episode.generated_tokens
                self.tokens["prefilled"] += episode.prefilled_tokens
        return groups

    def _mixed_groups(self) -> list[Group]:
        """Any groups over the count are kept, since to drop them would only weaken the control."""
        mixed = []
        for _ in range(MOST_DRAWS):
            mixed += [group for group in self._groups() if len({each.reward for each in group.episodes}) > 1]
            if len(mixed) * GROUP >= self._run.episodes:
                break
        return mixed

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started
