import math

import numpy as np
from pytest import approx

from doomcut.calibration.methods.gradual import best_ramp, chance_at, steered_ramp
from doomcut.calibration.methods.online import RecallBudget, steered_threshold


def test_the_bound_holds_when_every_flag_is_a_success():
    violations = 0
    for seed in range(200):
        rng, controller, lost, violated = np.random.default_rng(seed), RecallBudget(delta=0.2), 0, False
        for _ in range(60):
            grant = controller.grant(200)
            unlucky = rng.random(100) >= grant.audit_probability
            tossed = unlucky.cumsum() - unlucky < grant.aborts
            aborted = int((tossed & unlucky).sum())
            lost += aborted
            controller.settle(grant, 200 - aborted, 100, aborted, int((tossed & ~unlucky).sum()))
            violated |= lost > controller.lost_bound or lost > controller.budget
        violations += violated
        assert lost > 0.5 * controller.budget
    assert violations <= 0.2 * 200


def test_the_bound_holds_when_each_success_ends_with_a_chance_of_its_own():
    violations = 0
    for seed in range(100):
        rng, budget, lost, violated = np.random.default_rng(seed), RecallBudget(delta=0.2), 0, False
        for _ in range(60):
            grant = budget.grant(200)
            chances = np.maximum(grant.audit_probability, rng.random(100) ** 2)
            unlucky = rng.random(100) >= chances
            tossed = unlucky.cumsum() - unlucky < grant.aborts
            aborted = int((tossed & unlucky).sum())
            lost += aborted
            budget.settle(grant, 200 - aborted, 100, aborted, 0, chances[tossed & ~unlucky].tolist())
            violated |= lost > budget.lost_bound or lost > budget.budget
        violations += violated
        assert lost > 0.5 * budget.budget
    assert violations <= 0.2 * 100


def test_the_ramp_loses_no_more_than_its_share_and_goes_no_lower_than_it_is_told():
    peaks = np.column_stack([np.linspace(0, 8, 999), np.ones(999)])
    assert 1 - chance_at(peaks[:, 0], steered_ramp(peaks, 0.1, 0.1, -50), 0.1).mean() == approx(
        0.095, abs=0.005
    )
    assert steered_ramp(peaks, 0.1, 0.1, 7.5) == 7.5
    assert steered_ramp(peaks[:3], 0.1, 0.1, 0) == math.inf


def test_the_best_ramp_stops_the_episodes_that_have_nothing_left_to_teach():
    tokens, priorities = np.ones((200, 10)), np.full((200, 10), np.nan)
    priorities[:100, 1:], priorities[100:, 1:] = 1, 9
    variances = np.where(priorities == 9, 1e-4, 0.25)
    ramp = best_ramp(priorities, variances, tokens, tokens, 0.1)
    assert chance_at(np.array([1, 9]), ramp, 0.1).tolist() == [1, 0.1]
    assert chance_at(9, best_ramp(priorities, 0.25 * tokens, tokens, tokens, 0.1), 0.1) > 0.5


def test_batches_that_are_out_together_share_the_budget():
    controller = RecallBudget(successes=900)
    grants = [controller.grant(1000, concurrent=2) for _ in range(3)]
    assert 98 <= sum(grant.aborts for grant in grants) <= 100
    controller.release(grants[0])
    assert controller.grant(1000, concurrent=2).aborts == grants[0].aborts


def test_the_threshold_counts_an_audit_for_its_weight():
    peaks = np.column_stack([np.arange(99.0), np.ones(99)])
    assert steered_threshold(peaks, 0.1) == 89
    peaks[98, 1] = 5
    assert steered_threshold(peaks, 0.1) == 93
    assert steered_threshold(peaks[:3], 0.1) == steered_threshold(np.zeros((0, 2)), 0.1) == math.inf
