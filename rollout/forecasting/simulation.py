"""Simulates a training job from logged groups, with a policy that stays as it was in the logs.

Logs hold too few rollouts of a task to be repeated: a gate would take a task that failed four times for one
that always fails, and would learn each transcript by heart. So each task draws a chance of success from its
posterior, under a beta prior that is fitted to all the tasks. An episode draws its outcome from that chance.
It then takes the turns of a real episode that ended so, on a task of about the same length. It keeps their
lengths, errors and repetition, and those of their words that truly go with the outcome.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from scipy.special import betaln

from ..gating.examples import Example
from .rewards import RewardModel
from .steps import Group
from .wording import with_telling_words

DONORS = 8
"""An episode takes its turns from one of so many real episodes, those of the tasks nearest in length."""
PRIOR_SIZES = np.geomspace(0.05, 50, 31)
"""The sums of the beta prior's two parameters that are tried. A small one means that tasks differ much."""


@dataclass(frozen=True)
class _LoggedTask:
    name: str
    unit: str
    group_size: int
    episodes: int
    successes: int
    log_tokens: float
    """The mean logarithm of its episodes' tokens."""

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "_LoggedTask":
        examples = [example for group in groups for example in group]
        return cls(
            name=examples[0].outcome.task,
            unit=examples[0].unit,
            group_size=len(groups[-1]),
            episodes=len(examples),
            successes=sum(bool(example.outcome.success) for example in examples),
            log_tokens=float(np.mean([np.log1p(sum(example.tokens)) for example in examples])),
        )


@dataclass(frozen=True)
class _Task:
    name: str
    like: _LoggedTask
    chance: float
    """Its chance of success."""


class SimulatedJob:
    """Makes groups like the logged ones. Each episode's `unit` is that of the task that it imitates."""

    def __init__(self, groups: Sequence[Group], rng: np.random.Generator) -> None:
        self._rng = rng
        by_task: dict[str, list[Group]] = {}
        for group in groups:
            by_task.setdefault(group[0].outcome.task, []).append(group)
        tasks = {name: _LoggedTask.of(own) for name, own in by_task.items()}
        self._logged = list(tasks.values())
        self._prior = beta_prior(
            successes=np.array([task.successes for task in self._logged]),
            episodes=np.array([task.episodes for task in self._logged]),
        )

        # The shuffle keeps tasks of equal length from always giving the same donors.
        examples = [example for group in groups for example in group]
        examples = with_telling_words([examples[index] for index in rng.permutation(len(examples))])
        self._rewards = RewardModel(examples, rng)
        examples.sort(key=lambda example: tasks[example.outcome.task].log_tokens)
        self._donors: dict[bool, list[Example]] = {False: [], True: []}
        self._donor_lengths: dict[bool, list[float]] = {False: [], True: []}
        for example in examples:
            success = bool(example.outcome.success)
            self._donors[success].append(example)
            self._donor_lengths[success].append(tasks[example.outcome.task].log_tokens)

    def groups(self, *, revisit_share: float, group_size: int | None = None) -> Iterator[Group]:
        """Yield groups without end. By default, each has as many episodes as its task's logged group.

        With the chance `revisit_share`, a group is of the next logged task, in shuffled passes. Otherwise it
        is of a new task, which imitates a logged one and has no history.
        """
        pool = self._passes([self._task_like(logged, logged.name) for logged in self._logged])
        models = self._passes(self._logged)
        for number in count():
            if self._rng.random() < revisit_share:
                task = next(pool)
            else:
                model = next(models)
                task = self._task_like(model, f"{model.name} (simulated {number})")
            yield [self._episode(task) for _ in range(group_size or task.like.group_size)]

    def _passes(self, items: list) -> Iterator:
        while True:
            yield from (items[index] for index in self._rng.permutation(len(items)))

    def _task_like(self, logged: _LoggedTask, name: str) -> _Task:
        prior_successes, prior_failures = self._prior
        failures = logged.episodes - logged.successes
        chance = self._rng.beta(prior_successes + logged.successes, prior_failures + failures)
        return _Task(name=name, like=logged, chance=float(chance))

    def _episode(self, task: _Task) -> Example:
        success = bool(self._rng.random() < task.chance)
        if not self._donors[success]:
            success = not success
        donors = self._donors[success]
        lengths = self._donor_lengths[success]
        # The task's own episodes with this outcome lie between these two places, and are all candidates.
        first = bisect_left(lengths, task.like.log_tokens)
        last = bisect_right(lengths, task.like.log_tokens)
        margin = max(0, DONORS - (last - first) + 1) // 2
        donor = donors[self._rng.integers(max(0, first - margin), min(len(donors), last + margin))]
        outcome = replace(donor.outcome, task=task.name, reward=self._rewards.draw(task.like.name, donor))
        return replace(donor, outcome=outcome, unit=task.like.unit, group=None)


def beta_prior(*, successes: np.ndarray, episodes: np.ndarray) -> tuple[float, float]:
    """Return the likeliest beta distribution of the tasks' chances of success, among those with their mean.

    Both arrays are `[tasks]`. Tasks with one rollout each say nothing of its spread, so a weak preference for
    a uniform one is added.
    """
    successes = successes[:, None]
    episodes = episodes[:, None]
    mean = np.clip((successes / episodes).mean(), 1e-3, 1 - 1e-3)
    alpha = mean * PRIOR_SIZES
    beta = (1 - mean) * PRIOR_SIZES
    likelihood = (betaln(alpha + successes, beta + episodes - successes) - betaln(alpha, beta)).sum(axis=0)
    best = np.argmax(likelihood - np.log(PRIOR_SIZES / 2) ** 2 / 8)
    return float(alpha[best]), float(beta[best])
