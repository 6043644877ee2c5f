"""An online gate that has seen few episodes, or few of one outcome."""

import numpy as np
import pytest

from benchmarks.rare_successes import INVENTED, job_of
from doomcut import Gate, advantages
from doomcut.rollout.gating.budget import BETS, RecallBudget
from support.gates import run, transcript, turn


def feed(gate, rewards, visit=None):
    outcomes = []
    for reward in rewards:
        session = gate.start("task", visit)
        stop = session.check(turn(answer="Error" if reward < 1 else "ok")).stop
        outcomes.append(session.finish(None if stop else reward, turn() * 2))
    return outcomes


@pytest.mark.parametrize("stopping", ["gradual", "one_coin"])
@pytest.mark.parametrize("reward", [-3, 5])
def test_with_one_outcome_it_fits_but_flags_nothing_and_gives_plain_rloo(reward, stopping):
    gate = Gate(recall=0.5, guarantee="expected", stopping=stopping)
    outcomes = feed(gate, [reward] * 120)
    assert gate.metrics()["gate/fits"] == 2
    assert all(each.flag_turn is None for each in outcomes)
    rows = advantages(feed(gate, [5, -3, -3, -3], visit=1000))
    assert np.ravel(rows) == pytest.approx(np.repeat([8, -8 / 3, -8 / 3, -8 / 3], 2), abs=0.01)


def test_the_first_abort_comes_soon_after_the_guarantee_allows_it():
    gate = Gate(seed=0)
    rng = np.random.default_rng(0)
    successes = 0
    while successes < 20:
        log = transcript(rng, task=str(rng.random()))
        if log["reward"] and rng.random() > 0.05:
            continue
        if run(gate, log).aborted:
            break
        successes += log["reward"]
    assert 9 <= successes < 14


def test_successes_after_a_long_drought_bring_a_refit_before_its_time():
    gate = Gate(refit_every=10_000)
    feed(gate, [0] * 800)
    fits = gate.metrics()["gate/fits"]
    feed(gate, [0, 1] * 40)
    assert gate.metrics()["gate/fits"] > fits
    assert gate.policy().forecaster.success_reward == 1


def test_early_forecasts_add_no_variance_where_a_group_s_episodes_end_alike():
    ours = 0
    plain = 0
    for seed in range(4):
        gate = Gate(seed=seed, mode="shadow")
        job = job_of(INVENTED[2], episodes=128, success_rate=0.1, repeats=True, seed=seed)
        for first in range(0, len(job), 4):
            outcomes = []
            for episode in job[first : first + 4]:
                session = gate.start(episode.task, episode.visit)
                session.check(turn(answer=episode.turns[0].answer))  # this says next to nothing
                outcomes.append(session.finish(episode.success, turn() * 2))
            rewards = np.array([each.reward for each in outcomes])
            if outcomes[0].variances:
                ours += np.square(advantages(outcomes)).sum()
                plain += 2 * np.square(rewards - (rewards.sum() - rewards) / 3).sum()
    assert 0 < ours < 1.03 * plain


def test_a_budget_that_was_saved_with_fewer_bets_goes_on_without_the_others():
    budget = RecallBudget(evidence=[0.0] * 8)
    assert budget.evidence == [0.0] * 8 + [None] * (len(BETS) - 8)


def test_aborts_add_little_noise_where_a_group_shares_its_partial_credit():
    gate = Gate(seed=0)
    rng = np.random.default_rng(0)
    ours = 0
    plain = 0
    for visit in range(200):
        credit = rng.random()
        logs = [transcript(rng, f"task {visit}", rewards=(credit, credit + 0.1)) for _ in range(4)]
        outcomes = []
        for log in logs:
            session = gate.start(log["task"], visit)
            messages = log["messages"]
            stop = any(session.check(messages[:end]).stop for end in range(3, len(messages), 2))
            outcomes.append(session.finish(None if stop else log["reward"], success=log["reward"] > credit))
        rewards = np.array([log["reward"] for log in logs])
        turns = [len(log["messages"]) // 2 for log in logs]
        ours += sum(np.square(row).sum() for row in advantages(outcomes))
        plain += np.square(rewards - (rewards.sum() - rewards) / 3) @ turns
    assert ours < 1.25 * plain
