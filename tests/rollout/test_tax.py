"""The check values are those of Fireworks AI and Notte's "Agent Execution Tax"."""

import pytest

from doomcut.rollout import EpisodeSpec, StopReason, Turn, TurnStatus, load_config
from doomcut.rollout.metrics.meter import Meter
from doomcut.rollout.trainers.config_gate import close_step, gate_from_config
from support.episodes import make_episode

STATUSES = {"o": TurnStatus.OK, "r": TurnStatus.REJECTED, "m": TurnStatus.MALFORMED, "c": TurnStatus.CUT_OFF}


def episode(log, success, **fields):
    """Call n has 100 n prompt tokens, 7 of them computed, and 10 of output. A wasted one takes 3 s, not 1."""
    steps = [
        Turn(100 * number, [0.0] * 10, 7, None, "", STATUSES[letter], 0.0, seconds=3 if letter in "mc" else 1)
        for number, letter in enumerate(log, start=1)
    ]
    reason = {True: StopReason.SUCCEEDED, False: StopReason.FAILED, None: StopReason.ABORTED}[success]
    reward = None if success is None else float(success)
    return make_episode(EpisodeSpec("task", 0), reason, reward, success, steps=steps, **fields)


def metrics(episodes, *overrides):
    meter = Meter(load_config("quickstart", overrides), devices=2)
    meter.seconds = 900
    for each in episodes:
        meter.add(each)
    return meter.snapshot()


def from_log(calls, productive):
    """60 episodes, of which 45% succeed."""
    log = "m" * (calls - productive) + "o" * productive
    return metrics(episode(log[index::60], index < 27) for index in range(60))


def test_the_check_values():
    found = from_log(886, 721)
    keys = "tax/execution", "tax/retry_rate", "success/rate_estimated", "tax/adjusted_accuracy_estimated"
    assert [f"{found[key]:.1%}" for key in keys] == ["22.9%", "18.6%", "45.0%", "34.7%"]
    assert f"{found['tax/retries_in_10_steps']:.1f}" == "2.3"
    assert found["tax/retry_chance_in_10_steps"] == pytest.approx(1 - (721 / 886) ** 10)
    assert f"{from_log(828, 815)['tax/execution']:.1%}" == "1.6%"
    assert from_log(852, 852)["tax/execution"] == 0
    assert metrics([episode("moo", True)])["tax/execution"] == 0.5


def test_tokens_time_and_money():
    episodes = [episode("mcor", False), episode("oo", True), episode("om", True)]
    found = metrics([*episodes[:2], episode("om", True, token_seconds=[2, 1])], "price.gpu_hour=4")
    expected = {
        "calls/total": 8,
        "calls/productive": 5,  # a refused action is not a parse failure
        "calls/per_episode": 8 / 3,
        "calls/latency_p50_seconds": 1,
        "tax/tokens": 530,
        "tax/tokens_fraction": 530 / 1680,
        "tax/computed_tokens": 51,
        "tax/seconds": 9,
        "tax/seconds_fraction": 9 / 14,
        "tax/cascade_estimated": 0.5,
        "tax/gpu_seconds_estimated": 30 * 2 + 21 * 1,
        "tax/money_estimated": 81 * 4 / 3600,
        "cost/tokens_per_success": 40,
        "cost/money_per_success": 1,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert metrics(episodes, "price.million_tokens=5")["cost/money_per_success"] == pytest.approx(2e-4)
    assert metrics(episodes)["cost/money_per_success"] is None


def test_aborts_do_not_hide_the_cascade_tax():
    clean = [episode("o", True), episode("mo", True)]
    whole = metrics([*clean, *[episode("mo", False)] * 3])
    flag = {"flag_turn": 1, "audit_probability": 1 / 3}
    gated = [*clean, episode("m", None, **flag), episode("m", None, **flag)]
    assert metrics(gated)["tax/cascade_estimated"] is None
    audited = metrics([*gated, episode("mo", False, **flag)])
    assert audited["tax/cascade_estimated"] == whole["tax/cascade_estimated"] == 0.75


def test_in_training_each_audit_counts_by_its_own_chance():
    """Three successes ran on since the budget was closed. One audit at a chance of a quarter failed."""
    flags = [(True, 1.0)] * 3 + [(False, 0.25)] + [(None, 0.25)] * 3
    episodes = [episode("mooo", won, flag_turn=1, audit_probability=chance) for won, chance in flags]
    config = load_config("quickstart")
    gate = gate_from_config(config)
    found = close_step(gate, gate.open_batch(8), [*episodes, episode("oooo", False)], config)
    assert found["success/rate_estimated"] == 3 / 8
    assert found["tax/adjusted_accuracy_estimated"] == pytest.approx(3 / 8 * (1 - 7 / 25))
    assert found["tax/cascade_estimated"] == pytest.approx(-3 / 7)


def test_what_is_undefined_is_null_and_accuracy_stops_at_zero():
    assert metrics([])["tax/retry_rate"] is None
    hopeless = metrics([episode("mm", False)])
    assert [hopeless[key] for key in ("tax/execution", "tax/retry_rate", "cost/tokens_per_success")] == [
        None,
        1,
        None,
    ]
    assert metrics([episode("mmo", True)])["tax/adjusted_accuracy_estimated"] == 0
