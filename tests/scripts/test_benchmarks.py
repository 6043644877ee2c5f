"""The benchmarks run, at a toy size. Their figures are not asserted here."""

import json
import re
import subprocess
import sys

import pytest

from doomcut.rollout import load_config
from doomcut.scripts.benchmarks import check, memory, online, scale, throughput, webshop
from doomcut.scripts.commands import pipeline
from support.envs import gym_config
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


@pytest.mark.slow
def test_no_episode_is_lost_or_doubled_when_each_part_is_killed(run):
    command = [sys.executable, "-m", "doomcut.scripts.benchmarks.faults", run, "--episodes=600", "--kills=4"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "Kills: worker 1, scorer 1, node 1, driver 1" in result.stdout
    assert "600 stored, 0 lost, 0 twice, 0 errors" in result.stdout
    assert int(re.search(r"aborted: (\d+)", result.stdout)[1]) > 100


@pytest.mark.slow
def test_memory(tiny_model, capsys):
    memory.main([f"model.name={tiny_model}", "workers.count=1", "workers.slots=8"], episodes=200)
    assert re.search(r"SIMULATED.* 200( +[\d.]+){2}( +[1-9]\d+){3}", capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_the_small_policy_is_made_and_trained(tmp_path):
    def script(*arguments):
        result = subprocess.run(
            [sys.executable, "-m", *arguments], capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    policy, out = tmp_path / "policy", tmp_path / "out"
    script("doomcut.scripts.small_policy", policy, "--steps=2")
    out.mkdir()
    point = {"tokens": 10**9, "saved_tokens": 0, "seconds": 2, "learning_seconds": 1, "reward": 1}
    done = {"first": 0.25, "final": 0.5, "points": [point] * 2, "total/recall_estimated": 1}
    for arm in ("no aborts", "drop", "zero"):
        (out / f"{arm}-0.json").write_text(json.dumps(done))
    sizes = "limits.turns=1", "--seeds=1", "--goals=1", "--steps=2", "--episodes=8"
    shown = script("doomcut.scripts.benchmarks.training", "learning", policy, f"--out={out}", *sizes)
    assert "drop: 0.250 to 0.500" in shown
    assert json.loads((out / "unbiased-0.json").read_bytes())["total/episodes"] == 16
    assert (out / "training.png").read_bytes().startswith(b"\x89PNG")


def test_check(capsys):
    check.main(episodes=50, width=8)
    assert re.search(r"Messages alone( +[\d.]+){4}", capsys.readouterr().out)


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
