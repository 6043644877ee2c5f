"""The benchmarks run, at a toy size. Their figures are not asserted here."""

import gc
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks import (
    check,
    clipping,
    isolation,
    long_episodes,
    memory,
    online,
    pool,
    replays,
    scale,
    sketches,
    step_time,
    throughput,
    webshop,
)
from benchmarks.clock import best_turn_cap
from benchmarks.pool_job import Episode, Group, simulate_passes
from doomcut import Gate
from doomcut.rollout import load_config
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.examples import examples_of
from doomcut.scripts.commands import pipeline
from support import toy
from support.commands import benchmark
from support.envs import cue_config, gym_config
from support.gates import transcript
from support.models import tiny_llama
from support.shop import write_shop


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    config = gym_config(
        tiny_model, "Cue-v0", list(map(str, range(99))), episodes=1, wandb={"mode": "disabled"}
    )
    pipeline.run(
        load_config(config, ["calibration={episodes: 200, splits: 1, promise: pool}", "probes.layers=[2]"]),
        out,
    )
    return out


def test_throughput(run, capsys):
    throughput.main(run, ["gate.audit_probability=0.3"], episodes=40, repeats=1, lockstep=4)
    shown = capsys.readouterr().out
    rows = dict(re.findall(r"^ +(off|shadow|abort|lockstep) +(\d+ +\d+ +\d+)", shown, re.MULTILINE))
    assert rows["off"] == rows["shadow"] != rows["abort"]
    assert rows["lockstep"].startswith("4")
    assert float(re.search(r"Generated tokens saved: ([\d.]+)%", shown)[1]) > 20
    assert float(re.search(r"as the gated runs estimate it: ([\d.]+)%", shown)[1]) > 0


@pytest.mark.long
@pytest.mark.slow
def test_no_episode_is_lost_or_doubled_when_each_part_is_killed(run):
    command = [sys.executable, "-m", "benchmarks", "faults", run, "--episodes=600", "--kills=4"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "Kills: worker 1, scorer 1, node 1, driver 1" in result.stdout
    assert "600 stored, 0 lost, 0 twice, 0 errors" in result.stdout
    assert int(re.search(r"aborted: (\d+)", result.stdout)[1]) > 100


@pytest.mark.slow
def test_memory(tiny_model, capsys):
    memory.main([f"model.name={tiny_model}", "workers.count=1", "workers.slots=8"], episodes=200)
    assert re.search(r"SIMULATED.* 200( +[\d.]+){2}( +[1-9]\d+){3}", capsys.readouterr().out, re.DOTALL)


def test_sketches_keep_the_inner_products_of_the_output_layer_s_gradients(monkeypatch):
    monkeypatch.setattr(sketches, "WIDTH", 20_000)
    model = tiny_llama()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # not the embedding's too
    episodes = [episode for _, episode in toy.outcomes(model, aborts=False)]
    replies = (each for e in episodes for each in toy.logprobs(model, [e.token_ids])[0, [2, 4]])
    true = np.array(
        [torch.autograd.grad(each, model.lm_head.weight, retain_graph=True)[0].ravel() for each in replies]
    )
    found, products = sketches.sketch(model, episodes), true @ true.T
    assert found @ found.T == pytest.approx(products, abs=0.1 * float(products.max()))


def test_the_replay_and_the_clipping(tiny_model, tmp_path, monkeypatch):
    config = load_config(cue_config(tiny_model))
    data = sketches.stored_collection(config, 64, 40, tmp_path)
    monkeypatch.setattr(sketches, "sketch", None)
    assert len(sketches.stored_collection(config, 64, 40, tmp_path).episodes) == 320
    gates = {"off": {"mode": "off"}, "on": {"signals": "activation", "recall": 0.7, "success_at": 1}}
    off, on, *_ = replays.compare(data, gates, seeds=1).rows
    assert set(off[1:]) == {"1.000"}
    assert float(on[2]) < 0.95 and 0.7 <= float(on[-1]) <= 1
    monkeypatch.setattr(clipping, "DRAWS", 20)
    assert len(clipping.measure_clipping(data).rows) == 3


def test_the_simulated_pool_gains_and_keeps_the_mean_gradient():
    rng = np.random.default_rng(0)
    logs = [transcript(rng, f"task {number % 30}") for number in range(600)]
    # Half of the tasks always fail.
    kept = [log for log in logs if int(log["task"].split()[1]) % 2 or not log["reward"]]
    examples = examples_of(kept, success_at=1)
    passes = simulate_passes(examples, tasks=30, passes=7, seed=0)
    found = pool.Comparison.of(Gate(seed=0, spawn=inline), passes)
    assert found.ratio("groups") < 0.8
    assert found.gain > 1.5
    assert found.recall >= 0.9
    assert found.ratio("gradient") == pytest.approx(1, abs=3 * found.gradient_error)
    assert pool.Comparison.of(Gate(mode="off"), passes[:4]).gain == pytest.approx(1)


@pytest.mark.slow
def test_the_clock_counts_the_same_signal_in_both_of_trl_s_trainers():
    from benchmarks.timed.agent import Job
    from benchmarks.timed.arms import Arm, run

    outcomes = [True, False] * 4
    episodes = [Episode(won, [12, 12, 12] if won else [12] * 5, [not won] * 5) for won in outcomes]
    groups = [Group(f"task {number}", 0.5, episodes) for number in range(8)]
    assert best_turn_cap(groups) == 3
    plain = run(Arm(is_async=False), Job.of(groups), passes=1, pass_seconds=0)
    assert plain.generated == 32 * 36 + 32 * 60
    assert plain.signal**2 / plain.noise == pytest.approx(32**2 / plain.generated)
    capped = run(Arm(is_async=True, turn_cap=3), Job.of(groups), passes=1, pass_seconds=0)
    # TRL may train on rows past the pass's end. Each has 36 tokens, and an advantage of about 1 or -1.
    assert capped.signal / capped.noise == pytest.approx(0.5 / 36, rel=0.1)


def test_step_time(tiny_model, capsys):
    small = ["runtime=local", "workers.slots=8", "limits={turns: 2, reply_tokens: 2, context_tokens: 1024}"]
    step_time.main(tiny_model, [*small, "probes.layers=[1]"], steps=1, warm_up=0)
    assert re.search(r"4 x 8, no aborts +32 +[\d.]+( +1\.00){3}", capsys.readouterr().out)


def test_long_episodes(capsys):
    threshold = gc.get_threshold()
    long_episodes.main(episodes=4)
    gc.set_threshold(*threshold)
    assert re.search(r"check\D+396\b", capsys.readouterr().out)


def test_check(capsys):
    check.main(episodes=50, width=8)
    assert re.search(r"Messages alone( +[\d.]+){4}", capsys.readouterr().out)


def test_isolation(capsys):
    isolation.main(episodes=3, steps=2, slots=2)
    assert {"thread", "process"} <= set(capsys.readouterr().out.split())


def test_online(capsys):
    online.main(runs=1, episodes=100)
    assert len(re.findall(r"frozen +\d +\d +[\d.]+ +100%", capsys.readouterr().out)) == 6


def test_webshop(tmp_path, capsys):
    webshop.steps(write_shop(tmp_path), episodes=20)
    webshop.full(products=200, searches=5)
    assert re.search(
        r"Mean step: .*200 of them.*INVENTED.*Search: median", capsys.readouterr().out, re.DOTALL
    )


def test_scale(ray_cluster, tiny_model, capsys):
    scale.main([f"model.name={tiny_model}", "workers.count=1", "workers.slots=16"], seconds=[0.01])
    assert re.search(r"SIMULATED.*0\.01 s +1\d +[\d,]+( +\d+ ms){3} +0", capsys.readouterr().out, re.DOTALL)


@pytest.mark.filterwarnings("ignore:invalid value")  # this model solves nothing
def test_variance_replays_a_gate_that_is_off(tiny_model, tmp_path):
    sizes = "limits.turns=2", "limits.reply_tokens=4", "--goals=2", "--groups=4", "--seeds=1"
    shown = benchmark("variance", *sizes, "--policy", tiny_model, "--gate", "mode=off", "--out", tmp_path)
    assert "mode=off" in shown


def test_the_variance_benchmark_types_each_setting_as_the_gate_does(tmp_path):
    settings = replays.read_settings("mode=off recall=0.95 choose_tasks=false")
    assert settings == {"mode": "off", "recall": 0.95, "choose_tasks": False}
    assert Gate(**settings).settings.mode == "off"
    assert replays.read_settings("one_number=false signals=logprobs") == {
        "one_number": False,
        "signals": "logprobs",
    }
    for mistake in ("mode", "mood=off", "recall=2", "signals=none"):
        assert mistake in benchmark("variance", "--gate", mistake, "--out", tmp_path, fails=True)
    assert not list(tmp_path.iterdir())
