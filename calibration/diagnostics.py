"""Measures how well scores tell failures from successes, and sorts successes by difficulty."""

import numpy as np
import pandas as pd

from .table import ScoreTable

AUC_TURNS = 10


def ordered_pairs(table: ScoreTable, within_task: bool) -> np.ndarray:
    """Count, as `[turns, 2]`, the pairs of a failure and a success that are ordered rightly, and all pairs.

    Their ratio is the AUC. A tie counts half, and only episodes that went on after the turn take part.
    """
    scored = table.decisions & ~np.isnan(table.scores)
    episode, turn = scored[:, :AUC_TURNS].nonzero()
    task = pd.factorize(table.task)[0][episode] if within_task else 0
    rows = pd.DataFrame({"turn": turn, "task": task, "score": table.scores[episode, turn]})
    rows["failures"] = ~table.success[episode]
    rows["successes"] = table.success[episode]
    rows["ranks"] = rows.groupby(["turn", "task"])["score"].rank() * rows["failures"]
    groups = pd.DataFrame(rows.groupby(["turn", "task"]).sum())
    failures, successes, ranks = groups[["failures", "successes", "ranks"]].to_numpy(dtype=float).T
    turns = groups.index.get_level_values("turn").to_numpy(dtype=int)
    # This is the Mann-Whitney statistic, from the sum of the failures' ranks.
    right = np.bincount(turns, ranks - failures * (failures + 1) / 2, minlength=AUC_TURNS)
    pairs = np.bincount(turns, failures * successes, minlength=AUC_TURNS)
    return np.column_stack([right, pairs])


def difficulty_bands(table: ScoreTable) -> dict[str, np.ndarray]:
    """Give a mask over the episodes for each kind of success that the table holds.

    A task's difficulty comes from its *other* episodes, since a success would make its own task look easy.
    Where tasks have one episode each, the length of a success is the only sign of it.
    """
    if not table.success.any():
        return {}
    unit = pd.factorize(table.unit)[0]
    others = np.bincount(unit)[unit] - 1
    solved = np.bincount(unit, table.success)[unit] - table.success
    tokens = table.tokens.sum(axis=1)
    short, long = np.quantile(tokens[table.success], [1 / 3, 2 / 3]).astype(int)
    bands = {
        "hard tasks (under 1/3 solved)": 3 * solved < others,
        "middling tasks": (others <= 3 * solved) & (3 * solved < 2 * others),
        "easy tasks (2/3 or more solved)": (others > 0) & (2 * others <= 3 * solved),
        f"long successes (over {long} tokens)": tokens > long,
        "middling successes": (short < tokens) & (tokens <= long),
        f"short successes (up to {short} tokens)": tokens <= short,
    }
    return {name: band & table.success for name, band in bands.items() if (band & table.success).any()}
