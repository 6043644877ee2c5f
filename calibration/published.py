"""The evaluation of Ruan et al. as their code runs it, with each abort counted in their way and in ours.

They score an episode's last round too, and may abort there. That loses a success, and saves nothing real.
"""

from dataclasses import replace

import numpy as np

from .cascade import Cascade
from .evaluation import CURVE, Result
from .methods.paper import BudgetSearch, uniform_rule
from .replay import avoided_rounds, published_costs
from .splits import split_episodes
from .table import ScoreTable

SCORER = "published"
CALIBRATE_SHARE, TEST_SHARE = 0.2, 0.6


def evaluate_published(table: ScoreTable, splits: int, seed: int = 0) -> list[Result]:
    """Every round of the table has a score, the last too, cross-fitted over all the tasks."""
    # With each cost a round later, an abort is credited with the scored round, and a last round has a next.
    theirs = replace(
        table,
        rounds=table.rounds + 1,
        scores=np.pad(table.scores, ((0, 0), (0, 1)), constant_values=np.nan),
        tokens=np.pad(published_costs(table), ((0, 0), (1, 0))),
        prefilled=None,
    )
    results: dict[tuple[str, float], Result] = {}
    for index in range(splits):
        split = split_episodes(table.unit, "new_tasks", CALIBRATE_SHARE, TEST_SHARE, seed + index)
        gates, validation, known, test = map(
            theirs.take, (split.fit, split.calibrate, ~split.test, split.test)
        )
        if not (test.success.any() and len(known)):
            continue
        search, generated = BudgetSearch(gates, validation), table.tokens[split.test]
        for target in CURVE:
            rules = {
                "paper": search.best(target),
                "single_gate": search.best(target, "single_gate"),
                "uniform": uniform_rule(known, target),
            }
            for name, rule in rules.items():
                flags = Cascade(method="paper", promise="new_tasks", recall=target, rule=rule).flags_in(test)
                avoided = avoided_rounds(flags, test)
                result = results.setdefault((name, target), Result(scorer=SCORER, rule=name, target=target))
                result.recall.append(float(1 - avoided[test.success].any(axis=1).mean()))
                result.saved.append(float(generated[avoided[:, :-1]].sum() / max(1, generated.sum())))
                result.saved_as_published.append(
                    float(test.tokens[avoided].sum() / max(1, test.tokens.sum()))
                )
    return list(results.values())
