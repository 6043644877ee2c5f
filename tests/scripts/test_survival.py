"""`doomcut collect` under signals, a full disk and a W&B that does not answer."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest
import yaml

from doomcut.rollout import load_config
from doomcut.rollout.metrics import tracking
from doomcut.scripts.commands import pipeline
from support.commands import DOOMCUT, doomcut
from support.envs import gym_config
from support.instant import ENGINE
from support.tracking import wandb_points, wandb_runs

SECTIONS = {"engine": ENGINE, "gate": {"mode": "off"}, "wandb": {"interval": 0.1}}


@pytest.fixture
def job(tiny_model, tmp_path):
    config = gym_config(tiny_model, "Cue-v0", list("abc"), episodes=10**6, **SECTIONS)
    (tmp_path / "job.yaml").write_text(yaml.dump(config))
    return tmp_path / "job.yaml"


def visits(out):
    return sorted(pd.read_parquet(out / "episodes").visit)


def finish(job, out):
    count = max(visits(out), default=0) + 20
    pipeline.collect(load_config(job, [f"episodes={count}"]), out, resume=True)
    assert visits(out) == list(range(count))


@pytest.mark.slow
def test_signals_leave_no_process_and_a_run_to_resume(job):
    out, summary = job.with_name("out"), job.with_name("out") / "summary.json"
    # A shell that runs the tests in the background has set Ctrl-C to be ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        summary.unlink(missing_ok=True)
        command = [DOOMCUT, "collect", job, "runtime=ray", "--out", out, "--resume"]
        driver = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        while not summary.exists() and driver.poll() is None:
            time.sleep(0.05)
        finished, started = json.loads(summary.read_text())["episodes/succeeded"], driver.children(True)
        if number == signal.SIGKILL:
            # Ray's two idle agents take a minute to notice.
            started = [process for process in started if "Agent" not in " ".join(process.cmdline())]
            driver.kill()
        else:
            os.killpg(driver.pid, number)  # as a terminal and a job scheduler do
        assert "Traceback" not in driver.communicate(timeout=120)[1]
        left = psutil.wait_procs(started, timeout=20)[1]
        assert [process.cmdline() for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
        if number != signal.SIGKILL:
            assert driver.returncode == 128 + number
            assert len(visits(out)) >= max(1, finished)
    finish(job, out)


@pytest.mark.slow
def test_a_full_disk_keeps_what_was_collected(job, tmp_path):
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=700k none disk || exit 9; "$@"; code=$?; cp -r disk kept; exit $code'
    small_disk = ["unshare", "-rm", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], cwd=tmp_path).returncode:
        pytest.skip("a small disk needs mount namespaces")
    shutil.rmtree(tmp_path / "kept")
    command = [*small_disk, DOOMCUT, "collect", job, "--out", "disk/out"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert "error: the disk is full" in result.stderr and "Traceback" not in result.stderr
    out = tmp_path / "kept" / "out"
    reported = json.loads((out / "summary.json").read_text())
    assert len(visits(out)) >= max(10, reported["stop/succeeded"] + reported["stop/failed"] - 8)
    assert len(set(visits(out))) == len(visits(out))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_library_s_log_on_a_full_disk_prints_nothing():
    program = (
        "import logging; from doomcut.scripts.console import show_logs; show_logs()\n"
        "log = logging.getLogger('other'); log.addHandler(logging.FileHandler('/dev/full')); log.error('a')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_an_unreachable_wandb_is_logged_offline(job, tmp_path):
    program = (
        "import sys; from pathlib import Path; from doomcut.rollout import load_config\n"
        "from doomcut.rollout.metrics import tracking\n"
        "tracking.START_SECONDS = tracking.FINISH_SECONDS = 3\n"
        "with tracking.Tracker(Path.cwd(), load_config(sys.argv[1])) as tracker: tracker.log({'a': 1})"
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        online = {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "NETRC": str(tmp_path / "netrc")}
        env = os.environ | online | {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        command = [sys.executable, "-c", program, job]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert (result.returncode, "logged offline" in result.stderr) == (0, True), result.stderr
    assert [point["a"] for point in wandb_points(tmp_path)] == [1]


def test_a_wandb_that_fails_midway_costs_no_point(job, tmp_path, caplog):
    with tracking.Tracker(tmp_path, load_config(job)) as tracker:
        tracker.log({"a": 1})
        tracker.run.finish()
        tracker.log({"a": 2})
    assert "W&B has failed" in caplog.text
    assert (tmp_path / "metrics.jsonl").read_text() == '{"a": 1}\n{"a": 2}\n'


def test_a_resume_continues_the_same_wandb_run(job, tmp_path):
    for out, count in (("out", 2), ("out", 4), ("other", 2)):
        pipeline.collect(load_config(job, [f"episodes={count}"]), tmp_path / out, resume=True)
    (first, second), [other] = wandb_runs(tmp_path / "out"), wandb_runs(tmp_path / "other")
    assert first.run_id == second.run_id != other.run_id
    assert (first.resume, second.resume) == (False, True)


def test_a_project_name_that_wandb_refuses_is_mended(job, tmp_path, caplog):
    config = load_config(job, ["episodes=2", f"wandb.project=team/a:b{'c' * 200}"])
    assert pipeline.collect(config, tmp_path / "out").summary["episodes/total"] == 2
    assert [run.project for run in wandb_runs(tmp_path / "out")] == ["team-a-b" + "c" * 120]
    assert "allows no project named 'team/a:b" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [("PROJECT", "a/b", "logged in 'a-b'"), ("RUN_ID", "a:b", "Run ID cannot"), ("MODE", "ofline", "mode: ")],
)
def test_a_bad_wandb_variable_ends_no_job(job, tmp_path, name, value, warning):
    program = (
        "import sys; from pathlib import Path; from doomcut.rollout import load_config\n"
        "from doomcut.rollout.metrics.tracking import Tracker\n"
        "config = load_config(sys.argv[1], ['wandb.mode=offline'])\n"
        "with Tracker(Path.cwd(), config) as tracker: tracker.log({'a': 1})"
    )
    env, command = os.environ | {f"WANDB_{name}": value}, [sys.executable, "-c", program, job]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert (result.returncode, warning in result.stderr) == (0, True), result.stderr
    assert (tmp_path / "metrics.jsonl").read_text() == '{"a": 1}\n'
    assert len(wandb_runs(tmp_path)) == (name == "PROJECT")


def test_the_errors_that_stopped_a_run_are_played_again(tiny_model, tmp_path):
    kwargs, out = {"folder": str(tmp_path)}, tmp_path / "out"
    config = load_config(
        gym_config(tiny_model, "Faulty-v0", ["needs a file"], kwargs, episodes=40, **SECTIONS)
    )
    with pytest.raises(RuntimeError, match=r"20 episodes in a row failed.*the file is missing"):
        pipeline.collect(config, out)
    (tmp_path / "file").touch()
    assert pipeline.collect(config, out, resume=True).summary["episodes/succeeded"] == 40


def test_help_loads_no_heavy_library():
    program = "import sys, doomcut.scripts.cli; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "ray", "transformers", "pandas", "scipy", "sklearn", "wandb"} & set(loaded)
    assert "calibrate" in doomcut("--help")
