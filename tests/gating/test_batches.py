"""Batches that the caller opens, sends to other processes, and closes."""

import pickle

import numpy as np
import pytest

from doomcut import Gate
from support.gates import flags_from, transcript, turn


def elsewhere(thing):
    return pickle.loads(pickle.dumps(thing))


def step(gate, logs, ranks=2):
    """Each rank has a pickled part of the batch, and the rewards come after `finish`."""
    batch = gate.open_batch(len(logs))
    visits = gate.take_visits(len(logs))
    examples = []
    for rank in range(ranks):
        rows = range(rank, len(logs), ranks)
        part = elsewhere(batch.part(rank, ranks, [logs[row]["task"] for row in rows]))
        for row in rows:
            messages = logs[row]["messages"]
            session = part.start(logs[row]["task"], visits[row], 0)
            stopped = any(session.check(messages[:end]).stop for end in range(3, len(messages), 2))
            session.finish(None, None if stopped else messages)
            examples.append(elsewhere(session.example()).with_reward(logs[row]["reward"], success_at=1))
    gate.close_batch(batch, examples)
    return batch, [example.outcome for example in examples]


def test_parts_in_other_processes_teach_the_gate_and_keep_within_the_batch_s_aborts():
    gate, rng = Gate(recall=0.8), np.random.default_rng(0)
    successes = aborts = limited = 0
    for _ in range(12):
        logs = [transcript(rng, f"task {number}") for number in range(100)]
        batch, outcomes = step(gate, logs)
        aborted = sum(outcome.aborted for outcome in outcomes)
        assert aborted <= batch.metrics()["gate/aborts_allowed"]
        limited += batch.scored and not batch.unlimited
        successes += sum(log["reward"] for log in logs)
        aborts += aborted
    metrics = gate.metrics()
    assert limited > 1
    assert metrics["episodes/aborted"] == aborts > 200
    assert metrics["episodes/succeeded"] / successes >= metrics["recall/bound"] >= 0.8
    assert (metrics["episodes/total"], metrics["episodes/lost"], metrics["stop/error"]) == (1200, 0, 0)


def test_a_cancelled_batch_gives_its_aborts_back_and_cannot_be_closed():
    gate, rng = Gate(recall=0.8), np.random.default_rng(0)
    for _ in range(2):
        step(gate, [transcript(rng) for _ in range(100)])
    first, second = gate.open_batch(1000), gate.open_batch(1000)
    allowed = first.metrics()["gate/aborts_allowed"]
    assert allowed > 0 == second.metrics()["gate/aborts_allowed"]
    gate.cancel_batch(first)
    gate.cancel_batch(first)
    assert gate.open_batch(1000).metrics()["gate/aborts_allowed"] == allowed
    with pytest.raises(ValueError, match="not open"):
        gate.close_batch(first, [])


def test_a_frozen_gate_s_batch_draws_as_the_gate_does_and_counts_what_was_lost():
    gate = flags_from(1, audit_probability=0.5)
    batch = gate.open_batch(40)
    part = elsewhere(batch.part(0, 1))
    stops = [part.start("task", 7, sample).check(turn()).stop for sample in range(40)]
    assert stops == [gate.start("task", 7, sample).check(turn()).stop for sample in range(40)]
    assert set(stops) == {True, False}
    before = gate.metrics()["episodes/lost"]
    gate.close_batch(batch, [], lost=3)
    assert gate.metrics()["episodes/lost"] == before + 3


def test_restore_keeps_the_object_and_its_settings(tmp_path):
    watcher, rng = Gate(recall=0.8, mode="shadow"), np.random.default_rng(0)
    for _ in range(4):
        step(watcher, [transcript(rng) for _ in range(100)])
    watcher.save(tmp_path)
    gate = Gate(recall=0.8)
    gate.restore(tmp_path)
    assert gate.take_visits(1)[0] == 400
    assert any(outcome.aborted for outcome in step(gate, [transcript(rng) for _ in range(50)])[1])
    with pytest.raises(ValueError, match="only one is frozen"):
        flags_from(1).restore(tmp_path)
