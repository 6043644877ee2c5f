"""A gate that is aimed at collection, and the jobs and the controls of its benchmark."""

import numpy as np
import pytest

from benchmarks.collection import rules_in_hindsight, run_job
from benchmarks.rare_successes import INVENTED, Episode, Turn, agent_like, job_of
from doomcut import Gate
from doomcut.rollout.gating.collecting import Stakes
from doomcut.rollout.gating.examples import examples_of
from doomcut.rollout.proxy.opening import open_gate
from support.gates import flags_from, run, transcript, turn

WORDING, ERRORS, LATE = INVENTED


def job(agent, episodes, success_rate=0.05, repeats=False):
    return job_of(agent, episodes=episodes, success_rate=success_rate, repeats=repeats, seed=0)


def test_it_beats_every_simple_rule_where_the_wording_tells_and_keeps_no_recall():
    episodes = job(WORDING, 800, success_rate=0.1)
    gate = Gate(aim="collection", seed=0)
    result = run_job(gate, episodes)
    assert result.gain > 1.2 * max(rules_in_hindsight(episodes).values())
    assert result.recall < 0.9
    assert result.first_abort < 100
    metrics = gate.metrics()
    assert metrics.keys() == Gate().metrics().keys()
    assert metrics["recall/bound"] is None
    assert metrics["success/rate_estimated_low"] < 0.1 < metrics["success/rate_estimated_high"]


def test_it_finds_successes_that_come_last_and_look_worst():
    assert run_job(Gate(aim="collection", seed=0), job(LATE, 800)).gain > 0.9


def test_it_goes_on_alike_after_a_save_and_keeps_its_aim(tmp_path):
    episodes = job(ERRORS, 300, success_rate=0.2)
    gate = Gate(aim="collection", seed=0)
    run_job(gate, episodes[:200])
    gate.save(tmp_path / "collection")
    loaded = Gate.load(tmp_path / "collection")
    result = run_job(gate, episodes[200:])
    assert result == run_job(loaded, episodes[200:])
    assert result.saved > 0.2
    with pytest.raises(ValueError, match="the aim is 'training', but was 'collection'"):
        Gate.load(tmp_path / "collection", aim="training")
    Gate().save(tmp_path / "training")
    with pytest.raises(ValueError, match="the aim is 'collection', but was 'training'"):
        Gate.load(tmp_path / "training", aim="collection")


def test_in_shadow_mode_it_flags_and_stops_nothing():
    gate = Gate(aim="collection", mode="shadow")
    rng = np.random.default_rng(0)
    outcomes = [run(gate, transcript(rng)) for _ in range(100)]
    assert {each.audit_probability for each in outcomes} == {None, 1}


def test_the_proxy_takes_the_aim_as_text_and_resumes_with_it(tmp_path):
    gate = open_gate(tmp_path, None, {"aim": "collection", "mode": "abort"})
    assert gate.settings.audit_probability < 0.01
    gate.save(tmp_path)
    assert open_gate(tmp_path, None, {"mode": "abort"}).settings == gate.settings


@pytest.mark.parametrize("settings", [{"recall": 0.9}, {"guarantee": "expected"}, {"audit_probability": 0}])
def test_settings_that_it_cannot_honour_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Gate(aim="collection", **settings)


def test_a_frozen_gate_is_refused():
    with pytest.raises(ValueError, match="needs an online gate"):
        Gate.fit([transcript(np.random.default_rng(0))], aim="collection")
    with pytest.raises(ValueError, match="needs an online gate"):
        flags_from(1, aim="collection")


def test_every_token_and_success_is_staked_once_and_audits_are_weighted():
    stakes = Stakes.of(
        # The first episode's second decision is not kept, and the last episode has none.
        (np.array([0, 0, 1]), np.array([0, 2, 0])),
        costs=np.array([[1, 2, 4, 8], [16, 32, 0, 0], [64, 0, 0, 0]]),
        weights=np.array([[1.0, 1, 1, 2], [1, 1, 0, 0], [1, 0, 0, 0]]),
        success=np.array([True, False, True]),
        finished=np.array([False, False, False]),
    )
    assert stakes.costs.tolist() == [2 + 4, 2 * 8, 32]
    assert stakes.successes.tolist() == [0, 2, 0]
    assert (stakes.sure_cost, stakes.sure_successes) == (1 + 16 + 64, 1)


def test_the_rules_in_hindsight_take_their_best_limits():
    good = [Turn("a", "Done", 10), Turn("b", "Done", 10)]
    bad = [Turn("a", "Error", 5), Turn("a", "Done", 25), Turn("c", "Done", 50)]
    gains = rules_in_hindsight([Episode("1", 0, True, good), Episode("2", 1, False, bad)])
    assert gains == pytest.approx(
        {"token_cap": 100 / 50, "turn_cap": 100 / 50, "error_count": 100 / 25, "repeated_action": 100 / 50}
    )


def test_a_job_from_logs_has_their_errors_and_repeats_but_no_reply_twice():
    failure = {"task": "a", "reward": 0, "messages": turn("go", "Error") * 2 + turn("stop")}
    success = {"task": "a", "reward": 1, "messages": turn("go") + turn("stop")}
    episodes = job(agent_like("logs", examples_of([failure, success], 1.0)), 2000, 0.1, repeats=True)
    assert np.mean([each.success for each in episodes]) == pytest.approx(0.1, abs=0.02)
    failures = [each.turns for each in episodes if not each.success]
    assert {tuple(each.answer for each in turns) for turns in failures} == {("Error", "Error", "Done")}
    assert all(turns[0].reply == turns[1].reply != turns[2].reply for turns in failures)
    assert len({turns[0].reply for turns in failures}) == len(failures)


@pytest.mark.parametrize(("turns", "caution"), [(5, 1), (40, 10)])
def test_long_successes_make_the_fit_cautious(turns, caution):
    ones = np.ones((1, turns))
    cells = (np.zeros(turns - 1, int), np.arange(turns - 1))
    stakes = Stakes.of(cells, costs=ones, weights=ones, success=np.array([True]), finished=np.array([True]))
    assert stakes.caution == caution
