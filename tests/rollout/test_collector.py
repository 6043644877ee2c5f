"""Both runtimes, the real engine and a tiny model."""

import asyncio
import itertools
import time

import numpy as np
import pytest

from doomcut import Gate
from doomcut.rollout import Collector, EpisodeSpec, StopReason, load_config
from doomcut.rollout.runtime.plan import Plan
from doomcut.rollout.runtime.worker import RolloutWorker
from support.envs import gym_config
from support.gates import flags_from

on_ray = pytest.mark.parametrize("runtime", [pytest.param("ray", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture(scope="module")
def traces(runtime, tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def running(runtime, tiny_model, traces):
    config = gym_config(tiny_model, "Faulty-v0", ["wins"], {"folder": str(traces)}, runtime=runtime)
    with Collector(
        load_config(config, ["workers.slots=4", "limits.turns=400", "gate.mode=off"])
    ) as collector:
        yield collector


@pytest.fixture
def collector(running):
    running.reset_metrics()
    return running


def specs(collector, *tasks):
    collector.next_visit += len(tasks)
    return [EpisodeSpec(task, visit) for visit, task in enumerate(tasks, collector.next_visit - len(tasks))]


def test_groups_come_in_the_order_they_started_and_share_a_prompt(collector):
    groups = list(collector.groups(["slow", "wins", "wins"], size=3))
    assert [group.task for group in groups] == ["slow", "wins", "wins"]
    for group in groups:
        assert [episode.spec.sample for episode in group.episodes] == [0, 1, 2]
        assert len({episode.first_observation for episode in group.episodes}) == 1
    [later] = collector.groups(["wins"], size=1)
    assert len({group.id for group in [*groups, later]}) == 4
    assert len({group.episodes[0].first_observation for group in [*groups, later]}) == 4
    assert list(collector.groups([])) == []


def test_freed_slots_refill_around_a_straggler(collector):
    episodes = collector.play(specs(collector, "endless", *["wins"] * 30))
    assert [episode.spec.task for episode in itertools.islice(episodes, 30)] == ["wins"] * 30
    assert collector.metrics()["slots/active"] == 1
    episodes.close()


def test_slots_refill_while_the_caller_is_busy_but_not_without_bound(collector):
    groups = collector.groups(itertools.repeat("wins"), size=1)
    next(groups)
    deadline = time.monotonic() + 60
    while collector.metrics()["episodes/total"] < 64 and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(0.5)
    assert collector.metrics()["episodes/total"] == 64
    groups.close()


def test_leaving_early_cancels_and_closes_what_was_started(collector, traces):
    for _ in collector.groups(["wins", *["endless"] * 10], size=2):
        break
    metrics = collector.metrics()
    assert (metrics["episodes/succeeded"], metrics["slots/active"]) == (2, 0)
    assert 2 <= metrics["stop/cancelled"] == metrics["episodes/total"] - 2
    assert len(list(traces.glob("closed-*"))) == len(list(traces.glob("seen-*")))
    assert next(collector.groups(["wins"], size=4)).episodes[3].success


def test_a_new_call_ends_the_one_before(collector):
    old = collector.groups(["wins", "endless"], size=1)
    next(old)
    assert next(collector.groups(["wins"], size=1)).episodes[0].success
    with pytest.raises(RuntimeError, match="ended by a later call"):
        next(old)


def test_errors_are_retried_for_each_sample_and_are_never_a_reward(collector):
    flaky, broken, sound = collector.play(specs(collector, "flaky", "raises", "wins"), in_order=True)
    assert (flaky.success, flaky.attempts, sound.success, sound.attempts) == (True, 2, True, 1)
    assert (broken.stop_reason, broken.reward, broken.attempts) == (StopReason.ERROR, None, 3)
    assert broken.error == "ConnectionError: the server went away"


def test_when_everything_fails_the_collection_stops_with_the_cause(collector):
    with pytest.raises(RuntimeError, match=r"in a row failed.*the server went away"):
        list(collector.groups(itertools.repeat("raises")))


@on_ray
def test_a_dead_worker_s_episodes_are_run_again(collector):
    planned = specs(collector, "slow", "kills its worker", *["wins"] * 6)
    episodes = list(collector.play(planned, in_order=True))
    assert [episode.spec for episode in episodes] == planned
    assert all(episode.success for episode in episodes)
    assert episodes[1].attempts == 2


def test_misuse_is_refused(tiny_model):
    collector = Collector({"model": {"name": tiny_model}})
    with pytest.raises(ValueError, match="no task 'slime blok'"):
        collector.groups(["torch", "slime blok"])
    with pytest.raises(ValueError, match="list of task names"):
        collector.groups("torch")
    with pytest.raises(RuntimeError, match="not running"):
        next(collector.groups(["torch"]))


@on_ray
def test_a_scorer_with_a_7b_model_s_probes_restarts(collector):
    import ray

    # Ray would keep an argument of this size in its object store, and drop it before the restart.
    probes = {"weights": np.random.default_rng(0).normal(size=(7, 3585)).tolist()}
    cascade = flags_from(1).cascade.model_copy(update={"scorer": {"layer": 1, "probe": probes}})
    scorer = collector.pool.start_scorers(1, Gate.load(cascade).open_batch(0))[0].handle
    ray.kill(scorer, no_restart=False)
    time.sleep(1)
    restarted = scorer.__ray_call__.options(max_task_retries=-1).remote(
        lambda _: ray.get_runtime_context().was_current_actor_reconstructed
    )
    assert ray.get(restarted, timeout=120)
    collector.pool.start_scorers(0)


def test_a_worker_with_other_environment_data_refuses_to_start(collector):
    worker = RolloutWorker(load_config(collector.config, ["runtime=local"]), collector.pool.seats[0])
    plan = Plan("model", (), rules=collector.config.env.rules() | {"id": "other"})
    with pytest.raises(ValueError, match=r"env\.id is .* on a worker, but 'other' on the driver"):
        asyncio.run(worker.prepare(plan))
