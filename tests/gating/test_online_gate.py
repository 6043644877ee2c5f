"""The gate that learns as it goes, through the public API."""

import itertools
import math
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.online import trial
from doomcut import Gate, Outcome
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.examples import Example
from doomcut.rollout.gating.session import warn_once
from support.gates import flags_from, run, transcript, turn


def taught(count=600, **settings):
    gate, rng = Gate(**{"recall": 0.8} | settings), np.random.default_rng(0)
    logs = [transcript(rng, f"task {number // 4}") for number in range(count)]
    return gate, logs, [run(gate, log) for log in logs]


@pytest.mark.parametrize(("change", "at_once"), [("drift", 1), ("flip", 16), ("flip", 512)])
def test_recall_holds_under_drift_where_a_frozen_gate_fails(change, at_once):
    ours, theirs = (trial(0, 8000, at_once, change, rule) for rule in ("anytime", "frozen"))
    assert ours.worst_recall >= 0.9 > 0.8 > theirs.recall
    assert ours.aborts[:4000].sum() > 100 < ours.aborts[4000:].sum()


def test_the_guarantee_holds_with_a_scorer_that_goes_stale():
    stale = trial(0, 8000, 16, "flip", "anytime", refit_every=10**9, window=10**5)
    assert stale.worst_recall >= 0.9
    assert stale.aborts.sum() > 100


def test_the_expected_mode_steers_to_the_target():
    assert trial(0, 8000, 128, "flip", "expected").recall == pytest.approx(0.9, abs=0.03)


def test_it_learns_from_messages_alone_and_its_estimates_hold():
    gate, logs, outcomes = taught(2000)
    metrics, wins = gate.metrics(), sum(log["reward"] for log in logs)
    whole = sum(run(Gate(mode="off"), log).tokens for log in logs)
    saved = whole - metrics["tokens/generated"]
    assert saved > 0.25 * whole
    assert metrics["saved/tokens_estimated_low"] < saved < metrics["saved/tokens_estimated_high"]
    assert metrics["episodes/succeeded"] / wins >= metrics["recall/bound"] >= 0.8
    assert metrics["reward/mean_estimated"] == pytest.approx(wins / 2000, abs=0.04)
    assert metrics.keys() == Gate().metrics().keys()
    assert all(len({each.rule for each in outcomes[n : n + 4]}) == 1 for n in range(0, 2000, 4))
    assert taught()[2] == outcomes[:600]
    assert gate.replay(logs).saved_fraction > 0.4


def test_shadow_mode_flags_and_aborts_nothing():
    outcomes = taught(mode="shadow")[2]
    assert {outcome.audit_probability for outcome in outcomes} == {None, 1}


def test_shadow_mode_shows_what_aborts_would_have_saved_and_lost():
    gate = flags_from(2, mode="shadow")
    for turns, reward in [(2, 1), (3, 1), (5, 0)]:
        session = gate.start("task")
        for done in range(1, turns):
            session.check(turn() * done, tokens=10)
        session.finish(reward, turn() * turns, tokens=10)
    metrics = gate.metrics()
    assert (metrics["audits/succeeded"], metrics["audits/tokens_after_flag"]) == (1, 10 + 30)


@pytest.mark.parametrize("name", ["logprobs", "activation", "my_value"])
def test_it_uses_a_signal_that_it_is_given(name):
    gate, rng, stopped = Gate(recall=0.8), np.random.default_rng(0), []
    for wins in rng.random(500) < 0.4:
        hint = wins + rng.normal(0, 0.2)
        signal = {"logprobs": [hint - 2] * 3, "activation": [hint, rng.normal()], "my_value": hint}[name]
        session = gate.start("task")
        if session.check(turn(), **{name: signal}).stop:
            stopped.append(wins)
        session.finish(float(wins), turn() * 2)
    assert len(stopped) > 60 and np.mean(stopped) < 0.2


def test_it_changes_its_layer_when_another_comes_to_tell_more():
    gate, rng, layers = Gate(window=100, refit_every=50), np.random.default_rng(0), []
    for number, wins in enumerate(rng.random(1000) < 0.5):
        states = {
            layer: rng.normal(size=2) + 3 * wins * (layer == (4 if number < 300 else 8)) for layer in (4, 8)
        }
        session = gate.start(f"task {number}")
        session.check(turn(), activation=states)
        session.finish(float(wins), turn() * 2)
        layers.append(session.setup.layer)
    assert (layers[250], layers[-1]) == (4, 8)


def test_it_keeps_hidden_states_only_while_they_add_to_the_text(caplog, tmp_path):
    warn_once.cache_clear()
    gate, rng, setups = Gate(window=100, refit_every=50, seed=0), np.random.default_rng(0), []
    for number, wins in enumerate(rng.random(1000) < 0.5):
        session = gate.start(f"task {number}")
        session.check(turn(), activation={4: rng.normal(size=2) + 3 * wins * (number >= 300)})
        session.finish(float(wins), turn() * 2)
        setups.append(session.setup)
        if number == 400:
            assert gate.metrics()["gate/probe_layer"] is None
            assert not any(each.checkpoints[0].activations for each in gate.snapshot().window)
            gate.save(tmp_path)
    assert [key for key, _ in itertools.groupby(each.keeps_states for each in setups)] == [True, False, True]
    assert not Gate.load(tmp_path).start("task").setup.keeps_states
    assert gate.metrics()["gate/probe_layer"] == 4
    assert caplog.text.count("has stopped reading them. It tries them again after 400 episodes") == 1


def test_a_saved_gate_goes_on_as_the_original_does(tmp_path):
    gate, rng = Gate(recall=0.8, seed=3), np.random.default_rng(0)
    logs = [transcript(rng, f"task {number}") for number in range(900)]
    signals = {"activation": np.arange(3.0), "mine": 2}
    for log in logs[:400]:
        run(gate, log, lambda: signals)
    gate.save(tmp_path)
    loaded = Gate.load(tmp_path)
    ours, theirs = ([run(each, log, lambda: signals) for log in logs[400:]] for each in (gate, loaded))
    assert ours == theirs and any(outcome.aborted for outcome in ours)
    assert gate.metrics() == loaded.metrics()
    with pytest.raises(ValueError, match=r"the recall is 0\.5, but was 0\.8"):
        Gate.load(tmp_path, recall=0.5)
    (tmp_path / "window.parquet").write_text("junk")
    with pytest.raises(ValueError, match=r"window\.parquet is damaged"):
        Gate.load(tmp_path)
    with pytest.raises(ValueError, match="neither a cascade"):
        Gate.load(tmp_path / "nothing")


def test_a_session_that_is_kept_but_never_finished_holds_up_nothing():
    gate, logs, _ = taught(200)
    forgotten = gate.start("forgotten")
    outcomes = [run(gate, log) for log in logs * 5]
    assert sum(outcome.aborted for outcome in outcomes[-200:]) > 40
    assert gate.metrics()["episodes/lost"] == 1
    assert not forgotten.check(turn(answer="Error") * 7).stop
    forgotten.finish(1)
    assert (gate.metrics()["episodes/lost"], gate.metrics()["episodes/total"]) == (0, 1201)


def test_slow_sessions_and_saves_cost_the_others_few_aborts(tmp_path):
    gate, logs, outcomes = taught(1500)
    other, held, aborts = Gate(recall=0.8), {}, 0
    for number, log in enumerate(logs):
        if number % 100 == 0:
            held[number + 200] = other.start("slow")
            other.save(tmp_path)
        if number in held:
            held.pop(number).finish(0, turn())
        aborts += run(other, log).aborted
    assert aborts > 0.85 * sum(outcome.aborted for outcome in outcomes)
    assert (other.metrics()["episodes/lost"], Gate.load(tmp_path).metrics()["episodes/lost"]) == (0, 3)
    assert gate.metrics()["recall/bound"] >= 0.8


def test_recall_holds_when_episodes_overlap_and_every_flag_is_blind():
    """Successes run far longer than failures, so audits and stragglers are nearly all successes.

    The scorer learns to trust a hint, and is never refitted after the hint has become noise.
    """
    stale = False
    gate = Gate(recall=0.8, stopping="one_coin", spawn=lambda *fit: Future() if stale else inline(*fit))
    rng, running, kept, wins = np.random.default_rng(0), [], 0, 0
    for number in range(4000):
        stale = number >= 600
        won = rng.random() < 0.5
        running.append([gate.start(str(number)), won, number + rng.integers(200 if won else 20), False])
        for entry in [each for each in running if each[2] <= number]:
            session, won, _, checked = entry
            hint = rng.normal() - 2 * (won and not stale)
            if not checked and not session.check("a turn", hint=hint).stop:
                entry[2:] = number + rng.integers(200 if won else 20), True
                continue
            running.remove(entry)
            kept, wins = kept + bool(session.finish(won, "a turn, and another").success), wins + won
            assert kept >= 0.8 * wins
    assert kept < 0.95 * wins


def test_one_bad_activation_does_not_stop_the_fits(tmp_path):
    gate, rng = Gate(), np.random.default_rng(0)
    for number, wins in enumerate(rng.random(120) < 0.5):
        state = {5: [np.nan, 1], 6: [1, 2, 3]}.get(number, [wins + rng.normal(), 1])
        session = gate.start(str(number))
        session.check(turn(), activation={np.int64(12): state})
        session.finish(wins, turn() * 2)
    gate.save(tmp_path)
    assert Gate.load(tmp_path).start("task").setup.layer == 12


def test_threads_share_a_gate_that_fits_in_the_background():
    rng = np.random.default_rng(0)
    logs = [transcript(rng, f"task {number}") for number in range(500)]
    with ThreadPoolExecutor(8) as threads, ThreadPoolExecutor(1) as fitter:
        gate, outcomes = Gate(recall=0.8, spawn=fitter.submit), []
        for _ in range(3):
            outcomes += threads.map(lambda log: run(gate, log), logs)
            fitter.submit(int).result()
    metrics = gate.metrics()
    assert (metrics["episodes/total"], metrics["episodes/lost"]) == (1500, 0)
    assert metrics["episodes/aborted"] == sum(outcome.aborted for outcome in outcomes) > 100
    assert math.isclose(metrics["tokens/generated"], sum(outcome.tokens for outcome in outcomes))


def test_a_gate_that_never_sees_a_success_says_so(caplog):
    gate = Gate(success_at=1)
    for _ in range(100):
        gate.start("task").finish(0.9, turn() * 2)
    assert "set success_at" in caplog.text
    assert "32 episodes of more than one turn" in gate.start("task").check(turn()).reason


def test_so_does_a_gate_whose_episodes_end_elsewhere_and_only_once(caplog):
    gate, warnings = Gate(), []
    example = Example(Outcome("task", 1, 0.9, False), "task", [1], [1], [], [None])
    for _ in range(3):
        gate.close_batch(gate.open_batch(60), [example] * 60)
        warnings.append(caplog.text.count("set success_at"))
    assert warnings == [0, 1, 1]
