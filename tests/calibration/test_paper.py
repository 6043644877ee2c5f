import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta

from benchmarks.invented_scores import simulated_table
from doomcut.calibration import ScoreTable, calibrate
from doomcut.calibration.methods.paper import BUDGETS, BudgetSearch, uniform_rule
from doomcut.calibration.published import evaluate_published, published_share
from doomcut.calibration.replay import avoided_rounds, replay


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

    rule = BudgetSearch(gates, validation).best(recall)
    found = replay(validation.scores > rule.threshold_at(validation.turn_numbers), validation)
    assert found.saved_fraction == best > 0
    assert found.recall >= recall + 0.02


@pytest.mark.parametrize("search", ["single_gate", "uniform"])
def test_its_baselines_equal_brute_force(search):
    rng = np.random.default_rng(5)
    gates, validation = (simulated_table(rng, tasks, rounds=4) for tasks in (900, 300))
    vectors = [[budget] * 4 for budget in BUDGETS]
    if search == "single_gate":
        vectors = [np.where(np.arange(4) == index, budget, 1) for index in range(4) for budget in BUDGETS]
    limits = ([gate_by_definition(gates, *gate) for gate in enumerate(vector)] for vector in vectors)
    results = [replay(validation.scores > each, validation) for each in limits]
    rule = BudgetSearch(gates, validation).best(0.85, search)
    found = replay(validation.scores > rule.threshold_at(validation.turn_numbers), validation)
    assert found.saved_fraction == max(r.saved_fraction for r in results if r.recall >= 0.87) > 0


def test_it_gates_the_first_six_rounds_alone():
    table = simulated_table(np.random.default_rng(3), 2000, rounds=12)
    flags = calibrate(table, 0.8, "paper").flags(np.ones((1, 12)), turns=np.arange(1, 13))
    assert flags[0, :6].any()
    assert not flags[0, 6:].any()


def test_it_aborts_nothing_when_it_cannot_meet_the_target():
    table = simulated_table(np.random.default_rng(4), 400)
    assert calibrate(replace(table, scores=np.zeros_like(table.scores)), 0.99, "paper").rule is None
    few = calibrate(table.take(np.arange(40)), 0.9, "paper")
    assert few.rule is None
    assert f"of the 19 successes required; {few.successes_needed} more" in few.note


def test_the_uniform_baseline_shares_the_target_among_its_gates():
    table = simulated_table(np.random.default_rng(5), 6000, rounds=12)
    for index, limit in enumerate(uniform_rule(table, 0.8).thresholds):
        alive = table.scores[table.success & table.decisions[:, index], index]
        assert 0.8 ** (1 / 6) < np.mean(alive <= limit) < 0.8 ** (1 / 6) + 0.02


def test_the_published_count_adds_observations_and_the_scored_round():
    names, tokens, prefilled = (
        np.array(["a", "b"]),
        np.array([[10, 20, 30], [5, 0, 0]]),
        np.array([[99, 1, 2], [99, 0, 0]]),
    )
    table = ScoreTable(
        names, names, np.array([False, True]), np.array([3, 1]), np.zeros((2, 3)), tokens, prefilled
    )
    avoided = avoided_rounds(np.array([[False, True, False], [False] * 3]), table)
    assert tokens[avoided].sum() == 30
    assert published_share(avoided, table) == (20 + 2 + 30) / (11 + 22 + 30 + 5)


def test_as_published_an_abort_on_the_last_round_counts_and_really_saves_nothing():
    names, success = np.arange(2000), np.arange(2000) % 2 == 0
    scores = np.column_stack([np.zeros(2000), ~success])  # failure shows only in the last of two rounds
    table = ScoreTable(names, names, success, np.full(2000, 2), scores, np.full((2000, 2), 10))
    [result] = [each for each in evaluate_published(table, 3) if (each.rule, each.target) == ("paper", 0.9)]
    assert (result.recall, result.saved) == ([1] * 3, [0] * 3)
    assert result.saved_as_published == pytest.approx([0.25] * 3, abs=0.02)
