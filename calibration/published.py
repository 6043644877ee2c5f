"""Counts savings, and runs a whole evaluation, as the code of Ruan et al. does.

They add the tokens of observations and templates, and those of the scored turn, which are spent by then. They
score an episode's last turn too, and may abort there. That loses a success, and saves nothing real.
"""

from dataclasses import replace

import numpy as np

from .calibrate import Calibration
from .evaluation import CURVE, Result
from .methods.paper import uniform_rule
from .replay import avoided_rounds, share_of
from .splits import split_episodes
from .table import ScoreTable

SCORER = "published"


def published_share(avoided: np.ndarray, table: ScoreTable) -> float:
    """Give the saving as they count it, from the `avoided_rounds`."""
    counted = avoided.copy()
    counted[:, :-1] |= avoided[:, 1:]
    return share_of(_published_costs(table), counted)


def evaluate_published(table: ScoreTable, splits: int, seed: int = 0) -> list[Result]:
    """Run their protocol on a table in which every turn has a score, cross-fitted over all the tasks."""
    # With each cost a turn later, an abort is credited with the scored turn, and a last turn has a next.
    theirs = replace(
        table,
        rounds=table.rounds + 1,
        scores=np.pad(table.scores, ((0, 0), (0, 1)), constant_values=np.nan),
        tokens=np.pad(_published_costs(table), ((0, 0), (1, 0))),
        prefilled=None,
    )
    results: dict[tuple[str, float], Result] = {}
    for index in range(splits):
        split = split_episodes(
            table.unit, "new_tasks", calibrate_share=0.2, test_share=0.6, seed=seed + index
        )
        parts = Calibration(theirs, split, promise="new_tasks", delta=0.05, cost="generated")
        test = theirs.take(split.test)
        if not test.success.any() or not len(parts.known):
            continue
        for target in CURVE:
            rules = {
                "paper": parts.search.best(target),
                "single_gate": parts.search.best(target, "single_gate"),
                "uniform": uniform_rule(parts.known, target),
            }
            for name, rule in rules.items():
                avoided = avoided_rounds(parts.with_rule(rule, target, "paper").flags_in(test), test)
                result = results.setdefault((name, target), Result(scorer=SCORER, rule=name, target=target))
                result.recall.append(float(1 - avoided[test.success].any(axis=1).mean()))
                result.saved.append(share_of(table.tokens[split.test], avoided[:, :-1]))
                result.saved_as_published.append(share_of(test.tokens, avoided))
    return list(results.values())


def _published_costs(table: ScoreTable) -> np.ndarray:
    """Count each reply with the observation that answers it. The first prompt is left out."""
    costs = table.tokens.copy()
    if table.prefilled is not None:
        costs[:, :-1] += table.prefilled[:, 1:]
    return costs
