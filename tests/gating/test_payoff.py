"""What the default online gate gains on a simulated agent, and what its metrics say of that."""

from concurrent.futures import Future

import numpy as np
import pytest

from doomcut import Gate, advantages
from doomcut.rollout.gating.background import inline
from support.gates import run, transcript, turn


def trained(logs, **settings):
    gate = Gate(**settings)
    outcomes = [run(gate, log, visit=number // 8) for number, log in enumerate(logs)]
    rows = [
        row
        for start in range(len(logs) - 1600, len(logs), 8)
        for row in advantages(outcomes[start : start + 8])
    ]
    return gate, sum(each**2 for row in rows for each in row), sum(map(len, rows))


def test_the_default_cuts_variance_times_cost_and_its_metrics_say_by_how_much():
    rng = np.random.default_rng(0)
    logs = [transcript(rng, f"task {number // 8}") for number in range(3200)]
    (off, *plain), (gate, *ours), (shadow, *whole) = (
        trained(logs, mode=m) for m in ("off", "abort", "shadow")
    )
    (variance, turns), metrics = np.divide(ours, plain), gate.metrics()
    assert variance * turns < 0.35
    assert metrics["payoff/variance_ratio_estimated"] == pytest.approx(variance, rel=0.3)
    assert metrics["payoff/token_ratio_estimated"] == pytest.approx(turns, rel=0.15)
    assert metrics["payoff/variance_added_estimated"] == pytest.approx(ours[0] / whole[0] - 1, abs=0.25)
    assert metrics["payoff/learner_token_ratio_estimated"] < metrics["payoff/token_ratio_estimated"]
    assert metrics["payoff/net_gain_estimated"] > shadow.metrics()["payoff/net_gain_estimated"] > 1.5
    assert off.metrics()["payoff/net_gain_estimated"] == pytest.approx(1)


@pytest.mark.parametrize("shape", [0.01, 0.5, 20], ids=["alike", "mixed", "independent"])
def test_where_only_the_group_knows_the_task_the_baseline_is_no_worse_than_its_mean(shape):
    rng, logs = np.random.default_rng(0), []
    for number in range(300):
        chance = rng.beta(shape, shape)
        logs += [
            {
                "task": str(number),
                "reward": float(rng.random() < chance),
                "messages": [{"role": "user"}, *turn() * 3],
            }
            for _ in range(8)
        ]
    plain, ours = (trained(logs, mode=mode, skip_below=0)[1] for mode in ("off", "shadow"))
    assert ours < 1.1 * plain


def test_recall_holds_when_overlapping_successes_come_to_look_doomed():
    """The scorer goes stale, and each chance falls over several turns, while other episodes are tossed."""
    stale = False
    gate = Gate(recall=0.8, spawn=lambda *fit: Future() if stale else inline(*fit))
    rng, running, kept, wins, drops = np.random.default_rng(0), [], 0, 0, 0
    for number in range(3000):
        stale = number >= 800
        won = rng.random() < 0.5
        running.append((gate.start(str(number)), won, [], -1 if won and number < 800 else 1))
        for entry in [each for each in running if rng.random() < 0.1]:
            session, won, messages, sign = entry
            messages += turn()
            if (
                len(messages) < 10
                and not session.check(messages, hint=sign * len(messages) / 4 + rng.normal()).stop
            ):
                continue
            running.remove(entry)
            outcome = session.finish(won, messages)
            kept, wins, drops = (
                kept + bool(outcome.success),
                wins + won,
                max(drops, len(set(outcome.chances))),
            )
            assert kept >= 0.8 * wins
    assert drops > 2
    assert kept < 0.95 * wins
    assert gate.metrics()["recall/bound"] <= kept / wins


def test_a_loop_that_checks_only_later_turns_gets_a_gate():
    gate, rng = Gate(recall=0.8), np.random.default_rng(0)
    for number in range(400):
        log, session = transcript(rng), gate.start(str(number))
        stopped = len(log["messages"]) > 5 and session.check(log["messages"][:5]).stop
        session.finish(None if stopped else log["reward"], None if stopped else log["messages"])
    assert gate.metrics()["episodes/aborted"] > 20


@pytest.mark.parametrize("group", [1, 8])
def test_the_gain_from_aborts_stands_apart_from_the_baselines(group):
    rng = np.random.default_rng(0)
    logs = [transcript(rng, f"task {number // group}") for number in range(800)]
    gains = {}
    for mode in ("shadow", "abort"):
        gate = Gate(mode=mode, guarantee="expected", seed=0)
        for number, log in enumerate(logs):
            run(gate, log, visit=number // group)
        metrics = gate.metrics()
        gains[mode] = [metrics[f"payoff/{name}_gain_estimated"] for name in ("abort", "baseline", "net")]
    assert gains["shadow"][0] == pytest.approx(1)
    assert gains["abort"][0] > 1.1
    assert gains["abort"][1] == pytest.approx(gains["shadow"][1], rel=0.3)
    assert gains["abort"][2] == pytest.approx(gains["abort"][0] * gains["abort"][1])


def test_reading_the_metrics_does_not_change_them():
    read, unread = Gate(), Gate()
    rng = np.random.default_rng(0)
    for number in range(200):
        log = transcript(rng, f"task {number // 8}")
        for gate in (read, unread):
            run(gate, log, visit=number // 8)
        read.metrics()
    assert read.metrics() == unread.metrics()
