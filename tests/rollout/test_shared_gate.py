import asyncio
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from doomcut import Gate, SharedGate
from doomcut.rollout.runtime.actors import LocalActor
from doomcut.rollout.runtime.shared_gate import GateActor
from support.gates import flags_from, run, settle, transcript, turn


class Slow(GateActor):
    def __init__(self, seconds):
        super().__init__(flags_from(2, audit_probability=1e-9).snapshot())
        self.seconds, self.sizes = seconds, []

    async def decide(self, queries):
        self.sizes.append(len(pickle.loads(queries)))
        await asyncio.sleep(self.seconds)
        return super().decide(queries)


def test_waiting_sessions_share_one_call():
    actor = LocalActor(Slow(0.01))
    gate = SharedGate(actor, Gate().settings, 30)

    async def main():
        return await asyncio.gather(*(gate.start("task").acheck(turn() * turns) for turns in (1, 2, 3)))

    assert [decision.stop for decision in asyncio.run(main())] == [False, True, True]
    assert actor.target.sizes == [3]
    actor.kill()


def test_an_answer_must_be_awaited_before_the_episode_moves_on():
    actor = LocalActor(Slow(0.01))
    session = SharedGate(actor, Gate().settings, 30).start("task")

    async def main():
        asking = asyncio.create_task(session.acheck(turn()))
        await asyncio.sleep(0)
        for move_on in (lambda: session.finish(1), lambda: session.add("go")):
            with pytest.raises(RuntimeError, match="await it first"):
                move_on()
        await asking

    asyncio.run(main())
    assert session.finish(1).turns == 2
    actor.kill()


def test_a_loop_that_closed_with_a_query_in_flight_holds_up_no_later_one():
    actor = LocalActor(Slow(0.05))
    gate = SharedGate(actor, Gate().settings, 30)
    loop = asyncio.new_event_loop()
    with pytest.raises(TimeoutError):
        loop.run_until_complete(asyncio.wait_for(gate.start("task").acheck(turn()), 0.01))
    assert asyncio.run(asyncio.wait_for(gate.start("task").acheck(turn() * 2), 20)).stop
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()
    actor.kill()


def test_each_thread_may_have_an_event_loop():
    actor = LocalActor(Slow(0.05))
    gate = SharedGate(actor, Gate().settings, 30)

    async def decide():
        return await asyncio.wait_for(gate.start("task").acheck(turn() * 2), 20)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda _: asyncio.run(decide()).stop, range(8)))
    assert actor.target.sizes == [1] * 8
    actor.kill()


def test_under_a_late_or_dead_gate_episodes_run_on():
    actor = LocalActor(Slow(60))
    gate = SharedGate(actor, Gate().settings, 0.5)
    session = gate.start("task")
    for decision in (session.check(turn() * 2), asyncio.run(session.acheck(turn() * 3))):
        assert (decision.stop, "not answering" in decision.reason) == (False, True)
    actor.kill()
    assert session.finish(1).reward == 1
    assert "not answering" in gate.start("task").check(turn() * 2).reason


def test_a_group_that_one_copy_asked_about_is_weighted_in_another(ray_cluster):
    gate = SharedGate.of(settle(Gate(), ["lost"]), timeout=60)
    wanted = [visit for visit in range(80) if gate.wants("lost", visit)]
    assert 0 < len(wanted) < 20
    copy = SharedGate(gate.actor, gate.settings, timeout=60)
    assert copy.start("lost", wanted[0]).finish(0, turn()).group_weight == 10


def test_it_never_starts_ray_by_itself(monkeypatch):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    with pytest.raises(RuntimeError, match="needs Ray to be running"):
        SharedGate.of(Gate())


def test_many_processes_teach_one_gate(ray_cluster, tmp_path):
    import ray

    @ray.remote(num_cpus=0)
    def work(gate, seed):
        rng = np.random.default_rng(seed)
        gate.start("never finished")
        return [run(gate, transcript(rng, f"task {number}")) for number in range(200)]

    gate, outcomes = SharedGate.of(Gate(recall=0.7), timeout=60), []
    # Aborts begin only when the first fit has ended, however long its process takes to start.
    while len(outcomes) < 80_000 and sum(outcome.aborted for outcome in outcomes) < 50:
        outcomes += [
            o for part in ray.get([work.remote(gate, len(outcomes) + n) for n in (0, 1)]) for o in part
        ]
    gate.save(tmp_path)
    metrics = Gate.load(tmp_path).metrics()
    assert (metrics["episodes/total"], metrics["episodes/lost"]) == (len(outcomes), len(outcomes) / 200)
    assert metrics["episodes/aborted"] == sum(outcome.aborted for outcome in outcomes) >= 50
    assert gate.replay([transcript(np.random.default_rng(n)) for n in range(50)]).aborted > 10
