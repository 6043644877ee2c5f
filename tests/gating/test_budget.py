"""The recall bound of an online gate, and the thresholds with which it spends its budget."""

import math

import numpy as np
import pytest
from pytest import approx

from doomcut.rollout.gating.budget import RecallBudget, Survivor
from doomcut.rollout.gating.policy import gradual_chance, threshold_flagging, threshold_losing
from doomcut.rollout.gating.refitting import best_gradual_threshold


@pytest.mark.parametrize("own_chances", [False, True])
def test_the_bound_holds_when_every_flag_is_a_success(own_chances):
    violations = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        budget = RecallBudget(delta=0.2)
        lost = 0
        violated = False
        for _ in range(60):
            allowance = budget.allow(200)
            chances = np.maximum(allowance.audit_probability, own_chances * rng.random(100) ** 2)
            unlucky = rng.random(100) >= chances
            drawn = unlucky.cumsum() - unlucky < allowance.most_aborts
            allowance.episodes = 200
            allowance.flagged = 100
            allowance.aborted = int((drawn & unlucky).sum())
            allowance.survivors = list(map(Survivor, chances[drawn & ~unlucky].tolist()))
            budget.successes += 200 - allowance.aborted
            budget.settle(allowance)
            lost += allowance.aborted
            violated |= lost > budget.lost_bound or lost > budget.allowed_losses
        violations += violated
        assert lost > 0.5 * budget.allowed_losses
    assert violations <= 0.2 * 150


def test_batches_that_are_open_together_share_the_budget():
    budget = RecallBudget(successes=900)
    allowances = [budget.allow(1000, concurrent=2) for _ in range(3)]
    assert 98 <= sum(each.most_aborts for each in allowances) <= 100
    first = allowances[0].most_aborts
    budget.shrink(allowances[0], 0)
    assert budget.allow(1000, concurrent=2).most_aborts == first


def test_the_threshold_counts_an_audit_for_its_weight():
    successes = np.column_stack([np.arange(99.0), np.ones(99)])
    assert threshold_flagging(0.1, successes) == 89
    successes[98, 1] = 5
    assert threshold_flagging(0.1, successes) == 93
    assert threshold_flagging(0.1, successes[:3]) == threshold_flagging(0.1, np.zeros((0, 2))) == math.inf


def test_gradual_stopping_loses_no_more_than_its_share_and_starts_no_lower_than_it_is_told():
    successes = np.column_stack([np.linspace(0, 8, 999), np.ones(999)])
    threshold = threshold_losing(0.1, successes, floor=0.1, lowest=-50)
    assert 1 - gradual_chance(successes[:, 0], threshold, 0.1).mean() == approx(0.095, abs=0.005)
    assert threshold_losing(0.1, successes, floor=0.1, lowest=7.5) == 7.5
    assert threshold_losing(0.1, successes[:3], floor=0.1, lowest=0) == math.inf


def test_the_best_threshold_stops_the_episodes_that_have_nothing_left_to_teach():
    tokens = np.ones((200, 10))
    priorities = np.full((200, 10), np.nan)
    priorities[:100, 1:] = 1
    priorities[100:, 1:] = 9

    def best(variances):
        return best_gradual_threshold(
            priorities=priorities, variances=variances, tokens=tokens, costs=tokens, floor=0.1
        )

    assert gradual_chance(np.array([1, 9]), best(np.where(priorities == 9, 1e-4, 0.25)), 0.1).tolist() == [
        1,
        0.1,
    ]
    assert gradual_chance(9, best(0.25 * tokens), 0.1) > 0.5
