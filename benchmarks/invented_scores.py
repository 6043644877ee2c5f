"""Simulated score tables."""

import numpy as np
import pandas as pd
from scipy.special import expit

from doomcut.calibration import ScoreTable


def simulated_table(
    rng: np.random.Generator, tasks: int, rollouts: int = 1, rounds: int = 6, signal: float = 0.8
) -> ScoreTable:
    """Rollouts of one task share its difficulty, and a bias in their scores."""
    task = np.repeat(np.arange(tasks), rollouts)
    success = rng.random(len(task)) < rng.beta(1, 1, tasks)[task]
    lengths = np.where(success, rng.integers(1, rounds, len(task)), rng.integers(3, rounds + 1, len(task)))
    played = np.arange(rounds) < lengths[:, None]
    noise = rng.normal(size=played.shape) + rng.normal(size=tasks)[task, None]
    scores = expit(noise + signal * np.where(success, -1, 1)[:, None])
    tokens = rng.integers(5, 40, played.shape) * played
    return ScoreTable(task, task, success, lengths, np.where(played, scores, np.nan), tokens)


def as_frame(table: ScoreTable) -> pd.DataFrame:
    episode, column = (table.tokens > 0).nonzero()
    return pd.DataFrame(
        {
            "task": [f"task {number}" for number in table.task[episode]],
            "episode": episode,
            "round": column + 1,
            "score": table.scores[episode, column].round(6),
            "tokens": table.tokens[episode, column],
            "success": table.success[episode].astype(int),
        }
    )
