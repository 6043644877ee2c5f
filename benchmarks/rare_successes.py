"""Makes jobs in which few episodes succeed, from invented agents and from logs."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, logit
from scipy.stats import betabinom

from doomcut import read_transcripts
from doomcut.rollout.gating.examples import Example, examples_of
from doomcut.rollout.transcripts.files import log_files

POOL = 250
GROUP = 4
"""A job that repeats its tasks goes round a pool of that many, with a group of this size at each visit."""


class Turn(NamedTuple):
    reply: str
    answer: str
    tokens: int


class Episode(NamedTuple):
    task: str
    visit: int
    success: bool
    turns: list[Turn]


class Agent(NamedTuple):
    name: str
    chances: Callable[[np.random.Generator, int], np.ndarray] | None
    """Draws so many tasks' chances of success, before thinning. None if the logs repeat no task."""
    turns: Callable[[random.Random, int, bool], list[Turn]]
    """Draws the turns of an episode, given its task's number and whether it succeeds."""


def job_of(agent: Agent, *, episodes: int, success_rate: float, repeats: bool, seed: int) -> list[Episode]:
    """Draw each episode's outcome, and then its turns given that outcome, so thinning leaves no trace."""
    rng = np.random.default_rng(seed)
    if repeats:
        assert agent.chances
        visits = np.arange(episodes) // GROUP
        tasks = visits % POOL
        chances = _thinned(agent.chances(rng, POOL), success_rate)[tasks]
    else:
        visits = np.arange(episodes)
        tasks = visits
        chances = np.full(episodes, success_rate)
    successes = rng.random(episodes) < chances
    words = random.Random(seed)
    return [
        Episode(f"task-{task}", visit, success, agent.turns(words, task, success))
        for task, visit, success in zip(tasks.tolist(), visits.tolist(), successes.tolist(), strict=True)
    ]


def _thinned(chances: np.ndarray, mean: float) -> np.ndarray:
    """Divide every task's odds by one number, which is what dropping successes at random does."""
    logits = logit(chances.clip(0.001, 0.999))
    shift = brentq(lambda shift: expit(logits + shift).mean() - mean, -30, 30)
    return expit(logits + np.asarray(shift))


def _uniform(rng: np.random.Generator, tasks: int) -> np.ndarray:
    return rng.random(tasks)


def _support_turns(rng: random.Random, task: int, success: bool) -> list[Turn]:
    """This is the agent of examples/sample_logs.py, whose answers say in words whether it is on track."""
    on_track = rng.random() < (0.98 if success else 0.09)
    turns = [Turn(f"open_account {task}", "The account is open.", rng.randint(40, 120))]
    for page in range(2 + task % 7 + (0 if on_track else rng.randint(1, 5))):
        found = rng.random() < (0.8 if on_track else 0.15)
        answer = "One order matches the ticket." if found else "These orders are from other shops."
        if rng.random() < 0.1:
            answer = "Error: the search timed out."
        turns.append(Turn(f"search_orders {page + 1}", answer, rng.randint(40, 120)))
    return [*turns, Turn("I have refunded it.", "", 30)]


def _erring_turns(rng: random.Random, task: int, success: bool) -> list[Turn]:
    """Only errors tell the outcome, so a limit on errors is close to the best that can be done."""
    turns = []
    for _ in range(rng.randint(4, 12) if success else rng.randint(6, 16)):
        erred = rng.random() < (0.1 if success else 0.35)
        answer = "Error: no such file." if erred else "Done."
        turns.append(Turn(f"run {rng.getrandbits(32)}", answer, rng.randint(40, 120)))
    return turns


def _late_turns(rng: random.Random, task: int, success: bool) -> list[Turn]:
    """Successes are the longest episodes, and err most. Every stop loses, whatever a prior may expect."""
    turns = []
    for _ in range(rng.randint(12, 16) if success else rng.randint(3, 12)):
        erred = rng.random() < (0.3 if success else 0.2)
        answer = "Error: a test failed." if erred else "Done."
        turns.append(Turn(f"run {rng.getrandbits(32)}", answer, rng.randint(40, 120)))
    return turns


INVENTED = (
    Agent("invented: wording tells", _uniform, _support_turns),
    Agent("invented: errors tell", _uniform, _erring_turns),
    Agent("invented: successes come last", _uniform, _late_turns),
)


def logged_agents(folder: Path, only: str) -> Iterator[Agent]:
    """Yield an agent for each file of logs directly in the folder, if its name holds `only`."""
    for file in log_files(folder):
        if file.parent == folder and only in file.name:
            examples = examples_of(list(read_transcripts(file)), success_at=1.0)
            yield agent_like(file.name.partition(".json")[0], examples)


def agent_like(name: str, examples: Sequence[Example]) -> Agent:
    """Return an agent that has the logs' lengths, errors and repeats, and none of their words.

    A job needs more failures than the logs hold, and a scorer would know a transcript that came again by its
    words. So each episode gets new words, and its lengths are jittered by about a tenth.
    """
    by_outcome = [[each for each in examples if each.outcome.success == won] for won in (False, True)]
    if not all(by_outcome):
        raise ValueError(f"{name} needs both successes and failures")

    def turns(rng: random.Random, task: int, success: bool) -> list[Turn]:
        errors = 0
        repeats = 0
        made: list[Turn] = []
        example = rng.choice(by_outcome[success])
        for checkpoint, tokens in zip(example.checkpoints, example.tokens, strict=True):
            assert checkpoint.text
            answer = "Error" if checkpoint.text.errors > errors else "Done"
            reply = made[-1].reply if checkpoint.text.repeats > repeats else f"run {rng.getrandbits(32)}"
            made.append(Turn(reply, answer, round(tokens * rng.lognormvariate(0, 0.1))))
            errors = checkpoint.text.errors
            repeats = checkpoint.text.repeats
        return made

    return Agent(name, _chances_like(examples), turns)


def _chances_like(examples: Sequence[Example]) -> Callable[[np.random.Generator, int], np.ndarray] | None:
    """Fit a beta distribution to the tasks' counts of successes."""
    _, task = np.unique([each.outcome.task for each in examples], return_inverse=True)
    tries = np.bincount(task)
    if tries.max() == 1:
        return None
    wins = np.bincount(task, [bool(each.outcome.success) for each in examples])
    fitted = minimize(lambda logs: -betabinom.logpmf(wins, tries, *np.exp(logs)).sum(), x0=np.zeros(2))
    alpha, beta = np.exp(fitted.x)
    return lambda rng, tasks: rng.beta(alpha, beta, tasks)
