import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta

from doomcut.calibration import calibrate
from doomcut.calibration.paper import BUDGETS, fit_paper
from doomcut.calibration.replay import replay
from support.tables import simulated_table


def gate_by_definition(table, index, budget):
    scores = table.scores[table.success & (table.rounds > index + 1), index]
    for threshold in sorted(scores):
        kept = (scores <= threshold).sum()
        if budget < 1 and beta.ppf(0.05, kept, len(scores) - kept + 1) >= budget:
            return threshold
    return np.inf


@pytest.mark.parametrize(("seed", "recall"), [(0, 0.8), (1, 0.9), (2, 0.95)])
def test_the_search_equals_brute_force(seed, recall):
    rng = np.random.default_rng(seed)
    gates, validation = (simulated_table(rng, tasks, rounds=4) for tasks in (500, 200))
    gates, validation = (
        replace(table, scores=table.scores.round(2)) for table in (gates, validation)
    )  # ties
    options = [[gate_by_definition(gates, index, budget) for budget in BUDGETS] for index in range(4)]
    results = [replay(validation.scores > limits, validation) for limits in itertools.product(*options)]
    best = max(result.saved_fraction for result in results if result.recall >= recall + 0.02)

    rule = fit_paper(gates, validation, recall)
    found = replay(rule.flags(validation.scores, validation.tokens), validation)
    assert found.saved_fraction == best > 0
    assert found.recall >= recall + 0.02


def test_it_gates_the_first_six_rounds_alone():
    table = simulated_table(np.random.default_rng(3), 2000, rounds=12)
    flags = calibrate(table, 0.8, "paper").flags(np.ones((1, 12)), np.ones((1, 12)))
    assert flags[0, :6].any()
    assert not flags[0, 6:].any()


def test_it_aborts_nothing_when_it_cannot_meet_the_target():
    table = simulated_table(np.random.default_rng(4), 400)
    assert calibrate(table, 0.99, "paper").rule is None
    few = calibrate(table.take(np.arange(40)), 0.9, "paper")
    assert few.rule is None
    assert f"of the 19 required; {few.successes_needed} more" in few.note
