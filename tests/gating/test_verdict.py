"""The verdict on simulated trainers, whose steps take a time that the test works out."""

import numpy as np
import pytest

from doomcut import Gate
from doomcut.rollout.gating.timing import RECENT_STEPS, Step, StepLog, Timing, Work
from doomcut.rollout.trainers.reporting import Announcer
from support.gates import flags_from, run, transcript, turn


def steps_of(count, size=32):
    rng = np.random.default_rng(0)
    return [[transcript(rng, f"task {step}, {row // 8}") for row in range(size)] for step in range(count)]


def train(gate, steps, timing_of):
    """Return the run's seconds, and the verdict after each step."""
    seconds = 0
    verdicts = []
    for logs in steps:
        visits = gate.take_visits(len(logs) // 8)
        outcomes = [run(gate, log, visit=visits[row // 8]) for row, log in enumerate(logs)]
        gate.close_groups()
        timing = timing_of(sum(outcome.tokens for outcome in outcomes))
        seconds += timing.seconds
        verdicts.append(gate.record_step(timing))
    return seconds, verdicts


def noisy(fixed, per_token, gate_seconds=0.0):
    rng = np.random.default_rng(1)

    def timing_of(tokens):
        seconds = (fixed + per_token * tokens) * rng.normal(1, 0.01) + gate_seconds
        return Timing(seconds, gate_seconds, devices=8)

    return timing_of


@pytest.mark.parametrize("fixed", [0, 30])
def test_the_seconds_saved_are_those_of_a_paired_run_less_the_gate_s_own(fixed):
    steps = steps_of(50)
    plain, _ = train(Gate(mode="off"), steps, noisy(fixed, 0.02))
    gated, verdicts = train(Gate(guarantee="expected"), steps, noisy(fixed, 0.02, gate_seconds=2))
    verdict = verdicts[-1]
    assert verdict.seconds_saved == pytest.approx(plain - gated, rel=0.1)
    assert verdict.gpu_hours_saved == pytest.approx(8 * verdict.seconds_saved / 3600)
    assert verdict.speedup.low < plain / gated / (1 + verdict.variance_added) < verdict.speedup.high
    assert (verdicts[0].status, verdict.status) == ("is warming up", "is paying")
    assert "\n" not in str(verdict)
    assert f"{verdict.speedup.value:.2f}x" in str(verdict)
    assert verdicts[0].metrics().keys() == verdict.metrics().keys()


def test_an_asynchronous_trainer_saves_time_only_while_it_waits_for_rollouts():
    def speedup(waits):
        def timing_of(tokens):
            return Timing(tokens, token_seconds=tokens if waits else 0)

        return train(Gate(guarantee="expected"), steps_of(9), timing_of)[1][-1]

    assert speedup(waits=False).seconds_saved == pytest.approx(0, abs=1e-6)
    verdict = speedup(waits=True)
    assert verdict.seconds_saved == pytest.approx(verdict.tokens_saved) != 0


def test_groups_that_are_passed_over_save_whole_steps():
    rng = np.random.default_rng(0)
    gate = Gate()
    offered = 0
    for _ in range(40):
        wanted = 0
        while wanted < 8:
            task = offered % 16
            offered += 1
            if gate.wants(str(task), offered):
                wanted += 1
                for _ in range(4):
                    reward = float(task < 6 and rng.random() < 0.5)
                    gate.start(str(task), offered).finish(reward, turn(), tokens=10)
        verdict = gate.record_step(Timing(1.0))
    assert verdict.groups_passed_over == offered - 320 > 100
    assert verdict.seconds_saved == pytest.approx(offered / 8 - 40, rel=0.02)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_aborts_that_save_no_time_are_paused_and_tried_again(is_frozen, tmp_path, caplog):
    settings = {"window": 128, "audit_probability": 0.3}
    gate = flags_from(1, **settings) if is_frozen else Gate(guarantee="expected", **settings)
    announcer = Announcer()
    aborted = []
    paused = []
    for logs in steps_of(50):
        before = gate.metrics()["episodes/aborted"]
        _, [verdict] = train(gate, [logs], lambda _: Timing(10.0, token_seconds=0))
        announcer.see(verdict)
        aborted.append(gate.metrics()["episodes/aborted"] - before)
        paused.append(verdict.is_paused)
        if paused[-2:] == [False, True]:
            audited = gate.metrics()["episodes/audited"]
            gate.save(tmp_path)
            assert not Gate.load(tmp_path).verdict().is_paused  # as for another job
            gate.restore(tmp_path)
    first = paused.index(True)
    assert paused[first : first + 17] == [True] * 16 + [False]
    assert sum(aborted[first + 2 : first + 17]) == 0 < sum(aborted[first + 17 :])
    assert gate.metrics()["episodes/audited"] >= audited > 0
    assert "has paused its aborts" in caplog.text


def test_a_pause_ends_at_once_if_the_trainer_then_waits_for_rollouts():
    gate = Gate(guarantee="expected")
    aborted = [0]

    def timing_of(_):
        aborted.append(gate.metrics()["episodes/aborted"])
        return Timing(10.0, token_seconds=0 if aborted[-1] > aborted[-2] else 10)

    _, verdicts = train(gate, steps_of(50), timing_of)
    assert gate.metrics()["episodes/aborted"] > 300
    assert 0 < sum(verdict.is_paused for verdict in verdicts) <= 3


def test_the_wait_of_the_first_step_does_not_put_off_a_pause(tmp_path):
    gate = Gate(guarantee="expected")
    train(gate, steps_of(8), lambda _: Timing(10.0))
    gate.save(tmp_path)
    gate = Gate.load(tmp_path)  # it aborts from its second step on
    gate.record_step(Timing(10.0, token_seconds=10))
    _, verdicts = train(gate, steps_of(30), lambda _: Timing(10.0, token_seconds=0))
    assert any(verdict.is_paused for verdict in verdicts)


def test_seconds_that_were_saved_long_ago_stay_saved():
    log = StepLog()
    work = Work(episodes=8, aborted=4, tokens=100, aborted_tokens=100)
    for token_seconds in [10] * 100 + [0] * RECENT_STEPS:
        log.add(Step(Timing(10, token_seconds=token_seconds), work, longest=20), decides=True)
    assert log.seconds_saved() == pytest.approx(1000)


def test_timings_last_through_a_resume_but_not_into_another_job(tmp_path):
    gate = Gate(guarantee="expected")
    _, verdicts = train(gate, steps_of(9), lambda tokens: Timing(tokens, token_seconds=tokens))
    gate.save(tmp_path)
    other = Gate.load(tmp_path)
    assert (other.verdict().seconds_saved, other.verdict().speedup) == (0, None)
    assert (other.verdict().tokens_saved, other.verdict().episodes_spared) == (0, 0)
    other.restore(tmp_path)
    assert other.verdict().tokens_saved == verdicts[-1].tokens_saved > 0
    assert other.verdict().seconds_saved == verdicts[-1].seconds_saved > 0


def test_the_cost_of_watching_counts_every_gpu():
    verdict = Gate(mode="shadow").record_step(Timing(100, gate_seconds=36, devices=64))
    assert verdict.gpu_hours_saved == pytest.approx(-0.64)


def test_shadow_mode_claims_nothing():
    _, verdicts = train(Gate(mode="shadow"), steps_of(8), noisy(1, 0.02, gate_seconds=0.5))
    assert str(verdicts[-1]) == "doomcut is only watching."
    assert verdicts[-1].seconds_saved == pytest.approx(-8 * 0.5)
    assert (verdicts[-1].speedup, verdicts[-1].tokens_saved) == (None, 0)
