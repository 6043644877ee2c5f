"""An online gate's memory is bounded by turns and by bytes."""

from concurrent.futures import Future

import numpy as np
import pytest

from doomcut import Gate
from doomcut.rollout.gating import window
from support.gates import turn


def idle_gate():
    return Gate(spawn=lambda *_: Future())


def feed(gate, reward, turns, width=0):
    session = gate.start("task")
    messages = []
    for _ in range(turns):
        messages += turn()
        session.check(messages, activation=np.ones(width) if width else None)
    session.finish(reward, messages)


def kept_turns(example):
    return [checkpoint.turn for checkpoint in example.checkpoints]


def test_late_turns_are_thinned_alike_in_short_and_long_episodes(tmp_path):
    gate = idle_gate()
    feed(gate, 0, turns=40)
    feed(gate, 1, turns=100)
    gate.save(tmp_path)
    short, long = map(kept_turns, Gate.load(tmp_path).snapshot().window)
    assert short == [*range(1, 17), *range(18, 33, 2), 36, 40]
    assert long == [*short, *range(44, 65, 4), *range(72, 100, 8)]


def test_the_oldest_episodes_go_when_there_are_too_many_turns(monkeypatch):
    monkeypatch.setattr(window, "MOST_CHECKPOINTS", 100)
    gate = idle_gate()
    for number in range(200):
        feed(gate, number % 2, turns=2)
    assert len(gate.snapshot().window) == 50


def test_long_episodes_do_not_crowd_out_rare_successes(monkeypatch):
    monkeypatch.setattr(window, "MOST_CHECKPOINTS", 800)
    gate = idle_gate()
    for number in range(300):
        feed(gate, number % 10 == 0, turns=8)
    kept = gate.snapshot().window
    assert kept.rarer_outcomes >= window.LEAST_OF_EACH_OUTCOME
    assert sum(len(example.checkpoints) for example in kept) <= 800


@pytest.mark.parametrize("one_success_in, episodes, with_states", [(2, 60, 60), (8, 200, 60)])
def test_hidden_states_are_bounded_and_never_crowd_out_the_successes(
    one_success_in, episodes, with_states, monkeypatch
):
    monkeypatch.setattr(window, "MOST_STATE_BYTES", 60.9 * 2 * 4 * 10_000)
    gate = idle_gate()
    for number in range(200):
        feed(gate, number % one_success_in == 0, turns=2, width=10_000)
    kept = gate.snapshot().window
    assert kept.rarer_outcomes >= window.LEAST_OF_EACH_OUTCOME
    assert len(kept) == pytest.approx(episodes, rel=0.25)
    assert sum(bool(example.checkpoints[0].activations) for example in kept) == with_states
