"""Estimates of the seconds saved, against paired runs of the real engine on a simulated clock."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from doomcut.rollout import Collector, load_config
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.engines.hf import engine
from doomcut.rollout.metrics.meter import Meter
from doomcut.rollout.trainers.config_gate import close_step, gate_from_config
from support.envs import gym_config
from support.gates import flags_from


@pytest.fixture(scope="module", params=[0.1, 1.0], ids=["cheap prefill", "dear prefill"])
def paired(request, tiny_model):
    """A pass costs 4, and 1 more for each token that it generates. The first prompt is long."""
    clock, real = SimpleNamespace(now=0.0), engine.ModelRunner.run

    def run(runner, step):
        clock.now += 4 + sum(
            request.param * (c.end - c.start) if c.sequence.prefilling else 1 for c in step.chunks
        )
        return real(runner, step)

    sections = {"gate": {"audit_probability": 0.3}, "price": {"gpu_hour": 3600}}
    config = load_config(gym_config(tiny_model, "Wordy-v0", ["a"], **sections))
    with pytest.MonkeyPatch.context() as patch, Collector(config) as collector:
        patch.setattr(engine.ModelRunner, "run", run)
        patch.setattr(engine, "time", SimpleNamespace(perf_counter=lambda: clock.now))
        seconds, tokens = [], []
        for mode in ("off", "abort"):
            collector.set_gate(flags_from(1).cascade, mode)
            collector.reset_metrics()
            started, episodes = clock.now, list(collector.play(draw_episodes(config, range(200))))
            seconds.append(clock.now - started)
            tokens.append(collector.metrics()["tokens/generated"])
        return (
            config,
            episodes,
            seconds[1],
            seconds[0] - seconds[1],
            collector.metrics(),
            tokens[0] - tokens[1],
        )


def test_seconds_and_money_saved_are_those_of_a_paired_run(paired):
    _, _, spent, saved, metrics, _ = paired
    assert metrics["saved/gpu_seconds_estimated"] == pytest.approx(saved, rel=0.25)
    assert metrics["saved/money_estimated"] == pytest.approx(metrics["saved/gpu_seconds_estimated"])
    assert (
        metrics["saved/tokens_estimated"] * spent / metrics["tokens/generated"] > 1.4 * saved
    )  # the mean price


def test_so_are_those_of_a_training_run(paired):
    config, episodes, spent, saved, _, tokens = paired
    gate = gate_from_config(config)
    metrics = close_step(gate, gate.open_batch(len(episodes)), episodes, config, seconds=spent, devices=1)
    seconds = metrics["total/saved_gpu_seconds_estimated"]
    estimated = metrics["total/saved_tokens_estimated"]
    assert seconds / estimated == pytest.approx(
        saved / tokens, rel=0.15
    )  # so that the luck of the audits cancels


def test_without_an_engine_s_prices_idle_time_and_first_prompts_are_not_counted_as_saved(paired):
    config, episodes, spent, saved, *_ = paired
    meter, calls = Meter(config, 1), sum(episode.calls for episode in episodes)
    meter.seconds = 3 * spent  # two thirds of it idle
    for episode in episodes:
        steps = [replace(turn, seconds=spent * config.workers.slots / calls) for turn in episode.steps]
        meter.add(replace(episode, steps=steps, token_seconds=None))
    assert 0.4 * saved < meter.snapshot()["saved/gpu_seconds_estimated"] < 1.15 * saved
