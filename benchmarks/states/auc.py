"""Measures how well a score tells a task's failures from its successes."""

import numpy as np
from scipy.stats import mannwhitneyu

RESAMPLES = 500


def ordered_pairs(
    scores: np.ndarray, *, failed: np.ndarray, task: np.ndarray, turn: np.ndarray
) -> np.ndarray:
    """Return `[tasks, 2]`: the pairs in which the failure scores above the success, and all the pairs.

    A pair is a failure and a success of one task, after the same turn. So neither knowing which tasks are
    hard nor counting turns earns anything. A tie counts as half.
    """
    counts = []
    for name in np.unique(task):
        ordered = 0.0
        pairs = 0
        for number in np.unique(turn[task == name]):
            here = (task == name) & (turn == number)
            failures = scores[here & failed]
            successes = scores[here & ~failed]
            if len(failures) and len(successes):
                ordered += mannwhitneyu(failures, successes, method="asymptotic").statistic
                pairs += len(failures) * len(successes)
        counts.append((ordered, pairs))
    return np.array(counts)


def auc(counts: np.ndarray) -> float:
    """Return the area under the ROC curve within a task, from what `ordered_pairs` returned."""
    ordered, pairs = counts.sum(axis=0)
    return ordered / pairs if pairs else np.nan


def lead_error(counts: np.ndarray, over: np.ndarray) -> float:
    """Return the standard error of the difference between two scores' AUCs, by resampling the tasks."""
    draws = np.random.default_rng(0).integers(len(counts), size=(RESAMPLES, len(counts)))
    return float(np.nanstd([auc(counts[tasks]) - auc(over[tasks]) for tasks in draws]))
