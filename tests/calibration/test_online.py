import math

import numpy as np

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
