"""Real workers that die and hang."""

import pytest

from doomcut.rollout import Collector, EpisodeSpec, StopReason
from doomcut.rollout.runtime import recovery
from support.envs import gym_config
from support.instant import ENGINE


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def collector(ray_cluster, tiny_model, traces):
    sections = {
        "engine": ENGINE | {"options": {"poison": str(traces / "poison")}},
        "workers": {"slots": 4, "threads": 1, "episode_timeout": 6, "close_timeout": 1.5},
        "runtime": "ray",
        "gate": {"mode": "off"},
    }
    with Collector(
        gym_config(tiny_model, "Faulty-v0", ["wins"], {"folder": str(traces)}, **sections)
    ) as running:
        yield running


def play(collector, *tasks):
    return list(collector.play([EpisodeSpec(task, visit) for visit, task in enumerate(tasks)], in_order=True))


def test_an_episode_that_always_kills_its_worker_costs_only_itself(collector):
    guilty, *others = play(collector, "always kills", "slow", "slow", "wins")
    assert (guilty.stop_reason, guilty.reward, guilty.attempts) == (StopReason.ERROR, None, 3)
    assert all(episode.success for episode in others)
    assert others[0].attempts == 3


def test_a_worker_that_stops_answering_is_replaced(collector, monkeypatch):
    monkeypatch.setattr(recovery, "GRACE_SECONDS", 1)
    episodes = play(collector, "freezes its worker", "slow", "wins")
    assert all(episode.success for episode in episodes)
    assert episodes[0].attempts > 1


def test_a_dead_engine_is_replaced(collector, traces):
    (traces / "poison").touch()
    episodes = play(collector, *["wins"] * 8)
    assert all(episode.success for episode in episodes)
    assert episodes[0].attempts == 2
