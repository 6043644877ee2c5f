"""How well scores tell failures from successes, and which successes a rule loses."""

import numpy as np
import pandas as pd

from .table import ScoreTable

AUC_ROUNDS = 10


def ordered_pairs(table: ScoreTable, within_task: bool) -> np.ndarray:
    """`[rounds, 2]`: the pairs of a failure and a success that a round's scores order rightly, and all pairs.

    Their ratio is the AUC. A tie counts half, and only episodes that went on after the round take part.
    """
    episode, column = (table.decisions & ~np.isnan(table.scores))[:, :AUC_ROUNDS].nonzero()
    task = pd.factorize(table.task)[0][episode] if within_task else 0
    rows = pd.DataFrame({"round": column, "task": task, "score": table.scores[episode, column]})
    rows["failed"] = ~table.success[episode]
    rows["rank"] = rows.groupby(["round", "task"])["score"].rank() * rows["failed"]
    groups = rows.groupby(["round", "task"]).agg(
        failures=("failed", "sum"), size=("failed", "size"), ranks=("rank", "sum")
    )
    failures, size, ranks = groups.to_numpy(dtype=float).T
    rounds = groups.index.get_level_values("round").to_numpy(dtype=int)
    counts = ranks - failures * (failures + 1) / 2, failures * (size - failures)
    return np.column_stack([np.bincount(rounds, count, AUC_ROUNDS) for count in counts]).astype(float)


def difficulty_bands(table: ScoreTable) -> dict[str, np.ndarray]:
    """Masks over the episodes, of the successes in each band.

    A task's difficulty comes from its *other* episodes, since a success would make its own task look easy.
    Where tasks have one episode each, the length of a success is the only sign of it.
    """
    unit = pd.factorize(table.unit)[0]
    others, solved = np.bincount(unit)[unit] - 1, np.bincount(unit, table.success)[unit] - table.success
    tokens = table.tokens.sum(axis=1)
    short, long = (
        np.quantile(tokens[table.success], [1 / 3, 2 / 3]).astype(int) if table.success.any() else (0, 0)
    )
    bands = {
        "hard tasks (under 1/3 solved)": 3 * solved < others,
        "middling tasks": (others <= 3 * solved) & (3 * solved < 2 * others),
        "easy tasks (2/3 or more solved)": (others > 0) & (2 * others <= 3 * solved),
        f"long successes (over {long} tokens)": tokens > long,
        "middling successes": (short < tokens) & (tokens <= long),
        f"short successes (up to {short} tokens)": tokens <= short,
    }
    return {name: band & table.success for name, band in bands.items() if (band & table.success).any()}
