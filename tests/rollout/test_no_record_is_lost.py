"""Seeded faults from every side, with aborts and audits on: each episode that starts is stored once."""

import json
import os
import random
import signal
import subprocess
import time
from collections import Counter

import pytest
import yaml

from doomcut.envs import TextCraftSuite, check_suite
from doomcut.rollout import StopReason, load_config, read_episodes
from doomcut.scripts.commands import pipeline
from support.commands import DOOMCUT
from support.envs import gym_config
from support.gates import flags_from


def write_job(model, folder, salt, lethal, **sections):
    config = gym_config(model, "", list("abcdef"), {"folder": str(folder), "salt": salt, "lethal": lethal})
    config["env"] |= {"id": "support.unruly:Chaos", "parser": "support.unruly:parse"}
    config |= {
        "engine": {"type": "custom", "factory": "support.instant:ChaosEngine", "device": "cpu"},
        "workers": {"slots": 16, "threads": 1, "retries": 1, "episode_timeout": 2, "close_timeout": 1},
        "gate": {"audit_probability": 0.5},
        "wandb": {"mode": "disabled", "interval": 0.05},
        "episodes": 300,
        "seed": salt,
    }
    (folder / "job.yaml").write_text(yaml.dump(config | sections))
    flags_from(2).cascade.save(folder / "cascade.json")


def stored_and_summed_up(out):
    episodes, summary = list(read_episodes(out)), json.loads((out / "summary.json").read_text())
    assert len({episode.spec.visit for episode in episodes}) == len(episodes) == summary["episodes/total"]
    reasons = Counter(episode.stop_reason for episode in episodes)
    assert {reason: summary[f"stop/{reason}"] for reason in StopReason} == {r: reasons[r] for r in StopReason}
    assert summary["episodes/succeeded"] == sum(bool(episode.success) for episode in episodes)
    assert summary["episodes/audited"] == sum(episode.audited for episode in episodes)
    assert summary["tokens/generated"] == sum(episode.generated_tokens for episode in episodes)
    for episode in episodes:
        assert (episode.reward is None) == (episode.stop_reason in ("aborted", "error"))
        assert bool(episode.error) == (episode.stop_reason == "error")
    return episodes


def assert_whole(folder, count):
    episodes = stored_and_summed_up(folder / "out")
    assert sorted(episode.spec.visit for episode in episodes) == list(range(count))
    started = {int(path.name.removeprefix("started-")) for path in folder.glob("started-*")}
    assert started <= {episode.spec.env_seed for episode in episodes}
    assert len(started) > 0.9 * count  # the others failed before their environment was made
    assert {"aborted", "error", "succeeded", "failed"} <= {episode.stop_reason for episode in episodes}
    assert any(episode.audited for episode in episodes)


@pytest.mark.parametrize(("salt", "isolation"), [(1, "thread"), (2, "thread"), (3, "process")])
def test_in_one_process(tiny_model, tmp_path, salt, isolation):
    write_job(tiny_model, tmp_path, salt, lethal=0.02 * (isolation == "process"))
    config = load_config(tmp_path / "job.yaml", [f"env.isolation={isolation}"])
    check_suite(TextCraftSuite(isolation=isolation))  # the first process takes longer than these episodes may
    pipeline.collect(config, tmp_path / "out", tmp_path / "cascade.json")
    assert_whole(tmp_path, 300)


@pytest.mark.slow
def test_with_workers_that_are_killed_and_a_driver_that_is_signalled(tiny_model, tmp_path):
    rng, summary = random.Random(4), tmp_path / "out" / "summary.json"
    write_job(tiny_model, tmp_path, 4, lethal=0.0015, runtime="ray")
    command = [DOOMCUT, "collect", "job.yaml", "--cascade", "cascade.json", "--out", "out", "--resume"]
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # a test runner may ignore them
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    done = 0
    for number in (signal.SIGHUP, signal.SIGTERM, None):
        options = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen(command, cwd=tmp_path, text=True, **options) as driver:
            wanted = done + rng.randrange(20, 100)
            while number and driver.poll() is None and done < wanted:
                time.sleep(0.02)
                done = json.loads(summary.read_text())["episodes/total"] if summary.exists() else 0
            if number:
                (os.killpg if number == signal.SIGHUP else os.kill)(driver.pid, number)
            said = driver.communicate(timeout=600)[1]
        assert driver.returncode == (128 + number if number else 0), said
        assert "Cannot close" not in said
        done = len(stored_and_summed_up(tmp_path / "out"))
    assert list(tmp_path.glob("killed-*"))
    assert_whole(tmp_path, 300)
