"""With rewards between 0 and 1 and no threshold, the recall is a share of the reward."""

from concurrent.futures import Future
from functools import cache

import numpy as np
import pytest

from doomcut import Gate, advantages
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.budget import RecallBudget, Survivor
from doomcut.rollout.gating.named_rewards import SuccessRule
from doomcut.rollout.gating.session import warn_once
from support.gates import flags_from, turn

KINDS = {
    "lost": (10, lambda rng: rng.uniform(0, 0.1)),
    "middling": (4, lambda rng: 0.5),
    "open": (4, lambda rng: rng.choice([0.1, 0.9])),
}
"""Each kind of episode has its turns and its reward. Its first answer gives the kind away."""


def run_kind(gate, task, kind, reward):
    session = gate.start(task)
    messages = turn(answer=f"It looks {kind}.")
    for _ in range(KINDS[kind][0] - 1):
        if session.check(messages, tokens=10, is_open=float(kind == "open")).stop:
            return session.finish(None)
        messages += turn(answer="Error" if kind == "lost" else "ok")
    return session.finish(reward, messages, tokens=10)


@cache
def rubric_run():
    gate = Gate(seed=0, spawn=inline)
    rng = np.random.default_rng(0)
    kinds = rng.choice(list(KINDS), 2000).tolist()
    rewards = [KINDS[kind][1](rng) for kind in kinds]
    outcomes = [
        run_kind(gate, str(number), *each) for number, each in enumerate(zip(kinds, rewards, strict=True))
    ]
    return gate, np.array(kinds), np.array(rewards), outcomes


def test_a_rubric_that_never_reaches_1_saves_tokens_and_keeps_its_share_of_the_reward():
    gate, _, rewards, outcomes = rubric_run()
    kept = np.cumsum([outcome.reward or 0 for outcome in outcomes]) / rewards.cumsum()
    metrics = gate.metrics()
    assert kept.min() >= 0.9
    assert 0.9 <= metrics["recall/bound"] <= kept[-1] < 1
    assert metrics["recall/estimated"] == pytest.approx(kept[-1], abs=0.01)
    assert metrics["saved/fraction_estimated"] > 0.25
    assert metrics["episodes/succeeded"] == metrics["success/rate_estimated"] == 0


def test_the_reward_and_its_variance_are_forecast_apart():
    _, kinds, rewards, outcomes = rubric_run()
    latest = dict(zip(kinds.tolist(), outcomes, strict=True))
    forecasts = [latest[kind].forecasts[1] for kind in KINDS]
    assert forecasts == pytest.approx([0.05, 0.5, 0.5], abs=0.1)
    assert latest["open"].variances[1] == pytest.approx(0.16, rel=0.3)
    assert latest["middling"].variances[1] < 0.03
    assert latest["open"].variances[0] == pytest.approx(rewards.var(), rel=0.3)


def test_the_mean_advantage_is_the_reward_less_the_first_forecast():
    _, kinds, rewards, outcomes = rubric_run()
    late = [index for index in np.flatnonzero(kinds == "lost") if index > 500]
    found = [advantages([outcomes[index]])[0][0] for index in late]
    expected = [rewards[index] - outcomes[index].forecasts[0] for index in late]
    assert sum(outcomes[index].aborted for index in late) > 200
    assert np.mean(found) == pytest.approx(np.mean(expected), abs=0.02)


def test_the_share_of_the_reward_holds_when_the_scorer_goes_stale():
    stale = False
    gate = Gate(seed=0, spawn=lambda *fit: Future() if stale else inline(*fit))
    rng = np.random.default_rng(0)
    kept = 0.0
    total = 0.0
    for number in range(2000):
        stale = number >= 800
        kind = rng.choice(list(KINDS))
        reward = 0.95 if stale and kind == "lost" else KINDS[kind][1](rng)
        kept += run_kind(gate, str(number), kind, reward).reward or 0
        total += reward
        assert kept >= 0.9 * total
    assert kept < 0.98 * total


def test_the_bound_on_the_lost_credit_fails_no_more_often_than_delta():
    rng = np.random.default_rng(0)
    failures = 0
    for _ in range(100):
        budget = RecallBudget(delta=0.2, successes=1e6, has_partial_credit=True)
        lost = 0.0
        failed = False
        for _ in range(10):
            allowance = budget.allow(50)
            credits = rng.random(50) ** 2
            audited = rng.random(50) < allowance.audit_probability
            allowance.aborted = int((~audited).sum())
            allowance.survivors = [Survivor(allowance.audit_probability, each) for each in credits[audited]]
            budget.settle(allowance)
            lost += credits[~audited].sum()
            failed |= lost > budget.lost_bound
        failures += failed
        assert budget.lost_bound < 400  # counting each abort as a whole success would give about 450
    assert failures <= 20


@pytest.mark.parametrize(
    ("gate", "reward", "success", "credit"),
    [
        (Gate, 0.4, None, 0.4),
        (Gate, -3, None, 0),
        (Gate, 7, None, 1),
        (Gate, 0.4, True, 1),
        (Gate, 0.4, False, 0),
        (lambda: Gate(success_at=1), 0.4, None, 0),
        (lambda: Gate(success_at=0.3), 0.4, None, 1),
        (lambda: Gate(aim="collection"), 0.4, None, 0),
        (lambda: flags_from(2), 0.4, None, 0),
    ],
)
def test_partial_credit_counts_only_where_nothing_says_what_a_success_is(gate, reward, success, credit):
    gate = gate()
    assert gate.start("now").finish(reward, turn(), success=success).credit == credit
    late = gate.start("late")
    late.finish(None, turn())
    assert late.example().with_reward(reward, gate.settings.success_at, success).outcome.credit == credit


def test_a_trainer_s_single_reward_is_left_to_the_gate():
    assert SuccessRule.of(None, Gate()).judge(0.4, {"rubric": 0.4}, ["rubric"]) is None
    assert SuccessRule.of(None, Gate(success_at=0.3)).judge(0.4, {"rubric": 0.4}, ["rubric"]) is True


def test_the_gate_says_once_what_its_recall_protects(caplog):
    warn_once.cache_clear()
    gate = Gate()
    for reward in (0, 1, 0.2, 0.7):
        gate.start("task").finish(reward, turn())
    [record] = caplog.records
    assert "the recall is the share of the total reward" in record.message


def test_a_gate_that_has_counted_partial_credit_takes_no_threshold_later(tmp_path):
    gate = Gate()
    gate.start("task").finish(0.5, turn())
    gate.save(tmp_path)
    with pytest.raises(ValueError, match="counts partial credit"):
        Gate.load(tmp_path, success_at=1)
    with pytest.raises(ValueError, match="counts partial credit"):
        Gate(success_at=1).restore(tmp_path)


def test_tiny_credits_do_not_crowd_out_the_successes_that_set_the_threshold():
    gate = Gate(seed=0, spawn=inline)
    for number in range(900):
        run_kind(gate, str(number), *(("open", 1) if number % 10 == 0 else ("middling", 0.001)))
    assert 80 < len(gate.snapshot().success_priorities) <= 91


def test_a_saved_gate_goes_on_with_the_same_forecasts(tmp_path):
    gate, *_ = rubric_run()
    gate.save(tmp_path)
    first, second = (run_kind(Gate.load(each), "new", "open", 0.9) for each in (gate.snapshot(), tmp_path))
    assert first == second
    assert first.credit == 0.9
    assert Gate.load(tmp_path).snapshot().window.rarer_outcomes == gate.snapshot().window.rarer_outcomes
