"""Every episode gets a draw of its own, however its caller numbers it."""

import multiprocessing
import pickle

import pytest

from doomcut import Gate, SharedGate
from doomcut.rollout.gating import draws
from doomcut.rollout.runtime.actors import LocalActor
from doomcut.rollout.runtime.shared_gate import GateActor
from support.gates import flags_from, turn


def coin_gate():
    return flags_from(1, audit_probability=0.5)


def stops(session):
    stop = session.check(turn()).stop
    session.finish(None if stop else 0)
    return stop


def are_fair(tosses):
    return 0.3 < sum(tosses) / len(tosses) < 0.7


def test_a_name_that_comes_back_every_epoch_gets_fresh_draws_which_a_seed_repeats():
    runs = [[stops(gate.start("task", 3, 0)) for _ in range(100)] for gate in (coin_gate(), coin_gate())]
    assert are_fair(runs[0])
    assert runs[0] == runs[1]


def test_two_runs_give_a_name_the_same_draw_in_whatever_order_it_comes():
    names = [(f"task {visit}", visit, sample) for visit in range(10) for sample in range(4)]
    one, other = coin_gate(), coin_gate()
    forwards = [stops(one.start(*name)) for name in names]
    backwards = [stops(other.start(*name)) for name in reversed(names)]
    assert forwards == backwards[::-1]


@pytest.mark.parametrize("settings, alike", [({}, False), ({"seed": 0}, True)])
def test_gates_in_several_processes_share_no_draws_unless_they_share_a_seed(settings, alike, monkeypatch):
    monkeypatch.setattr("doomcut.rollout.gating.gate.fresh_entropy", draws.fresh_entropy)
    gates = [flags_from(1, audit_probability=0.5, **settings) for _ in range(2)]
    one, other = ([stops(gate.start("task", visit)) for visit in range(60)] for gate in gates)
    assert (one == other) == alike


def test_parts_that_each_number_a_group_from_0_are_refused():
    gate = coin_gate()
    batch = gate.open_batch(2)
    sessions = [batch.part(index, 2).start("task", 0, 0) for index in range(2)]
    assert stops(sessions[0]) == stops(sessions[1])
    with pytest.raises(ValueError, match="across all the parts"):
        gate.close_batch(batch, [session.example() for session in sessions])


def test_a_group_that_was_forgotten_gets_fresh_draws(monkeypatch):
    monkeypatch.setattr(draws, "REMEMBERED_GROUPS", 2)
    gate = coin_gate()
    epochs = [[stops(gate.start(task, visit=0)) for task in "abc"] for _ in range(100)]
    assert all(are_fair(of_task) for of_task in zip(*epochs, strict=True))


def test_draws_are_fresh_after_each_resume(tmp_path):
    gate = coin_gate()
    tosses = []
    for _ in range(60):
        tosses.append(stops(gate.start("task", 3, 0)))
        gate.save(tmp_path)
        gate = Gate.load(tmp_path)
    assert are_fair(tosses)


@pytest.mark.parametrize("batches", [1, 100])
def test_a_part_of_a_batch_gives_fresh_draws_to_a_name_that_comes_back(batches):
    gate = coin_gate()
    tosses = []
    for _ in range(batches):
        batch = gate.open_batch(100 // batches)
        part = pickle.loads(pickle.dumps(batch.part(0, 1)))
        sessions = [part.start("task", 3, 0) for _ in range(100 // batches)]
        tosses += map(stops, sessions)
        gate.close_batch(batch, [session.example() for session in sessions])
    assert are_fair(tosses)


def test_each_copy_of_a_shared_gate_numbers_a_group_from_the_same_count():
    gate = coin_gate()
    actor = LocalActor(GateActor(gate.snapshot()))
    sessions = [SharedGate(actor, gate.settings, 30).start("task", visit=7) for _ in range(60)]
    assert [session.sample for session in sessions] == list(range(60))
    assert are_fair([stops(session) for session in sessions])
    actor.kill()


@pytest.mark.parametrize("use", [lambda gate: gate.start("task"), lambda gate: gate.open_batch(8)])
def test_the_copy_of_a_gate_in_a_forked_process_is_refused(use):
    gate = Gate()
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()

    def child():
        try:
            use(gate)
        except RuntimeError as error:
            errors.put(str(error))

    process = context.Process(target=child)
    process.start()
    process.join()
    assert not errors.empty()
    assert "a copy that a fork made" in errors.get()
