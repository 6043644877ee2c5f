"""The one estimator of what aborts saved and lost, against simulations in which the truth is known."""

import numpy as np
import pytest

from benchmarks.audits import SCENARIOS, Scenario, simulate, simulate_run
from doomcut import Outcome
from doomcut.rollout.gating.accounts import Accounts, Estimate


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_estimates_are_unbiased_and_intervals_cover_without_being_too_wide(scenario):
    for result in simulate(scenario, runs=1000).values():
        assert abs(result.bias) < 3 * result.standard_error
        assert result.coverage >= 0.92
        assert result.width < (1.25 if scenario.episodes >= 1000 else 1.6)


@pytest.mark.parametrize("success_rate", [0.03, 0.9])
@pytest.mark.parametrize("audit_probability", [0.02, 1])
def test_the_success_rate_is_covered_at_any_rate_and_with_few_audits_or_no_aborts(
    success_rate, audit_probability
):
    scenario = Scenario(1000, audit_probability, recall=0.6, success_rate=success_rate)
    rng = np.random.default_rng(0)
    if audit_probability == 1:
        estimates = [
            Accounts(episodes=1000, succeeded=each) for each in rng.binomial(1000, success_rate, 400)
        ]
    else:
        estimates = [simulate_run(scenario, rng).accounts for _ in range(400)]
    rates = [each.success_rate() for each in estimates]
    assert np.mean([each.low <= success_rate <= each.high for each in rates if each]) >= 0.92


def gradually_stopped(rng):
    """An episode of six turns whose chance falls turn by turn, faster for a failure, and its lost tokens."""
    success = bool(rng.random() < 0.4)
    falls = rng.uniform(0.9 if success else 0.3, 1, size=5)
    chances = [1.0, *np.maximum(0.1, falls.cumprod()).tolist()]
    tokens = rng.integers(10, 50, size=6).tolist()
    draw = rng.random()
    turns = sum(draw < chance for chance in chances)
    aborted = turns < 6
    outcome = Outcome(
        task="task",
        turns=turns,
        reward=None if aborted else float(success),
        success=None if aborted else success,
        aborted=aborted,
        flag_turn=1,
        audit_probability=chances[min(turns, 5)],
        chances=chances[: turns + 1],
    )
    return outcome, success, tokens


def test_they_hold_when_each_episode_has_chances_of_its_own():
    rng = np.random.default_rng(0)
    token_errors, recall_errors, covered = [], [], []
    for _ in range(150):
        accounts = Accounts()
        saved = successes = 0
        for _ in range(300):
            outcome, success, tokens = gradually_stopped(rng)
            accounts.add(outcome, tokens[: outcome.turns])
            saved += sum(tokens[outcome.turns :])
            successes += success
        tokens, recall = accounts.tokens_saved(), accounts.recall()
        true_recall = accounts.succeeded / successes
        token_errors.append(tokens.value / saved - 1)
        recall_errors.append(recall.value - true_recall)
        rate = accounts.success_rate()
        covered.append(
            [
                tokens.low <= saved <= tokens.high,
                recall.low <= true_recall <= recall.high,
                rate.low <= 0.4 <= rate.high,
            ]
        )
    assert abs(np.mean(token_errors)) < 0.015
    assert abs(np.mean(recall_errors)) < 0.015
    assert np.mean(covered, axis=0).min() >= 0.92


def accounts_of(aborted, audits):
    """Fifty plain successes, so many aborts, and an audit for each pair of a reward and its later tokens."""
    accounts = Accounts()
    flag = {"flag_turn": 1, "audit_probability": 0.25}
    for _ in range(50):
        accounts.add(Outcome("task", 1, 1.0, True), [5])
    for _ in range(aborted):
        accounts.add(Outcome("task", 1, None, None, aborted=True, **flag), [5])
    for reward, tokens in audits:
        accounts.add(Outcome("task", 2, reward, reward >= 1, **flag), [5, tokens])
    return accounts


def test_audits_stand_for_the_aborted():
    accounts = accounts_of(18, [(1.0, 10), (0.5, 30)])
    assert accounts.tokens_saved().value == pytest.approx(18 * 20)
    assert accounts.success_rate().value == pytest.approx((50 + 10) / 70)
    assert accounts.mean_reward() == pytest.approx((50 + 15) / 70)


def test_no_audited_success_does_not_mean_certainty():
    recall = accounts_of(90, [(0.0, 100)] * 10).recall()
    assert recall.value == recall.high == 1
    assert recall.low < 0.8


def test_without_aborts_nothing_is_lost_and_without_audits_nothing_is_known():
    assert accounts_of(0, [(1.0, 10)]).recall() == Estimate(1, 1, 1)
    assert accounts_of(0, [(1.0, 10)]).tokens_saved() == Estimate(0, 0, 0)
    blind = accounts_of(5, [])
    assert [blind.recall(), blind.tokens_saved(), blind.success_rate(), blind.mean_reward()] == [None] * 4


def test_the_correction_of_the_recall_does_not_overshoot_where_audits_are_very_few():
    accounts = accounts_of(400, [(1.0, 10)] + [(0.0, 10)] * 7)
    uncorrected = 51 / (51 + 400 / 8)
    assert 0.75 * uncorrected < accounts.recall().value < uncorrected
