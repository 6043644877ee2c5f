"""The commands, from their arguments to what they print and write."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
import yaml

from benchmarks.invented_scores import as_frame, simulated_table
from doomcut.calibration import Cascade
from doomcut.rollout import Collector, load_config
from doomcut.rollout.storage.labelled import read_labelled
from support.commands import DOOMCUT, doomcut, invoke
from support.envs import gym_config
from support.shop import write_shop


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("job") / "job.yaml"
    config = gym_config(tiny_model, "Cue-v0", [f"task {number}" for number in range(12)], episodes=400)
    config["workers"]["slots"] = 48
    config |= {"probes": {"layers": [2]}, "calibration": {"promise": "pool", "splits": 1}}
    path.write_text(yaml.dump(config | {"wandb": {"interval": 0.1}}))
    return path


@pytest.fixture(scope="module")
def labelled(job):
    """A collection that was interrupted and then resumed."""
    out = job.with_name("labelled")
    # A shell that runs the tests in the background has set Ctrl-C to be ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([DOOMCUT, "collect", job, "workers.slots=2", "--out", out])
    while not (out / "summary.json").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130
    assert 0 < len(pd.read_parquet(out / "episodes")) < 400
    invoke("collect", job, "--out", out, "--resume")
    return out


@pytest.fixture(scope="module")
def cascade(labelled):
    path = labelled.with_name("cascade.json")
    shown = invoke("calibrate", labelled, "--recall", "0.85", "--out", path)
    for words in (
        "all signals",
        "no hidden states",
        "turn cap of",
        "error limit of",
        "95% interval",
        "<- used",
    ):
        assert words in shown
    assert "held-out tasks" not in shown.lower()  # its promise is `pool`
    assert "successes) of 12 tasks." in " ".join(shown.split())  # so it is tested on the tasks that it learnt
    return path


def test_a_resumed_collection_holds_each_episode_once(labelled):
    assert sorted(pd.read_parquet(labelled / "episodes").visit) == list(range(400))
    assert json.loads((labelled / "summary.json").read_text())["episodes/total"] == 400


def test_collect_with_a_cascade_aborts_and_cannot_be_calibrated_on(job, cascade, tmp_path):
    shown = invoke("collect", job, "episodes=100", "seed=1", "--cascade", cascade, "--out", tmp_path / "out")
    assert "Tokens saved, estimated" in shown
    assert (pd.read_parquet(tmp_path / "out" / "episodes").stop_reason == "aborted").sum() > 30
    assert "collected with aborts" in invoke(
        "calibrate", tmp_path / "out", "--out", tmp_path / "c", fails=True
    )


def test_evaluate_a_run(labelled, tmp_path):
    shown = invoke("evaluate", labelled, "--splits", 2, "--cost", "total", "--out", tmp_path)
    assert "generated and prompt tokens" in " ".join(shown.split())
    assert "repeat limit" in (tmp_path / "report.html").read_text()
    scorers = set(pd.read_csv(tmp_path / "results.csv").scorer.dropna())
    assert scorers == {"default", "behaviour", "published"}
    assert "layer 2" in set(pd.read_csv(tmp_path / "auc.csv").scorer)


def test_certify_on_a_shadow_run(job, labelled, cascade, tmp_path):
    shadow = "episodes=30", "seed=1", "gate.mode=shadow", "--cascade", cascade
    invoke("collect", job, *shadow, "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    successes, lost = summary["episodes/succeeded"], summary["audits/succeeded"]
    shown = invoke("certify", cascade, tmp_path, fails=True)
    assert f"keeps {successes - lost} of {successes} successes" in shown
    assert "gate.mode=shadow" in invoke("certify", cascade, labelled, fails=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("limits.turns=9", "limits.turns is 9, but was 30"),
        ("sampling.temperature=0.5", "sampling.temperature is 0.5, but was 1.0"),
        ("env.instructions=Hurry", "env.prompt is"),
        ("env.tasks=[other]", "env.tasks is '1 tasks"),
    ],
)
def test_a_cascade_names_the_condition_that_differs(job, cascade, override, message):
    with pytest.raises(ValueError, match=message):
        Collector(load_config(job, [override]), cascade)


def test_a_model_may_move_but_not_change(job, cascade, tiny_model, tmp_path):
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    config = load_config(job, [f"model.name={moved}"])
    assert Collector(config, cascade).mode == "abort"
    weights = moved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8000] + bytes(8000))
    with pytest.raises(ValueError, match=r"model\.name is"):
        Collector(config, cascade)


def test_an_interrupted_run_is_read_up_to_its_first_gap(labelled, tmp_path):
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    copy = shutil.copytree(labelled, tmp_path / "copy", ignore=shutil.ignore_patterns("wandb"))
    for part in copy.glob("episodes/*.parquet"):
        pq.write_table(pq.read_table(part).filter(pc.field("visit") != 250), part)
    assert len(read_labelled(copy).episodes) == 250


@pytest.mark.slow
def test_run_on_textcraft_without_successes_or_a_wandb_login(tiny_model, tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_API_KEY")}
    settings = [f"model.name={tiny_model}", "model.warm_start.demonstrations=4", "workers.count=1"]
    shown = doomcut(
        *("run", "quickstart", *settings, "episodes=6", "calibration.episodes=20", "--out", tmp_path / "out"),
        env=env | {"NETRC": str(tmp_path / "no-netrc")},
    )
    assert "9 more are needed" in shown
    assert "W&B: offline" in shown
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["episodes/total"], summary["episodes/aborted"], summary["heldout/recall"]) == (6, 0, None)


def test_prepare_webshop_and_run_on_it_with_constrained_actions(tiny_model, tmp_path):
    out = tmp_path / "out"
    small = f"model.name={tiny_model}", "model.warm_start.demonstrations=2", "runtime=local"
    command = "run", "webshop-small", *small, "episodes=4", "calibration.episodes=14", "--out", out
    assert "run `doomcut prepare webshop`" in invoke(*command, fails=True)
    shown = invoke("prepare", "webshop", write_shop(tmp_path / "files"))
    assert "15 products, 17 synthetic and 1 human goals" in shown
    assert "Execution tax" in invoke(*command, "limits.reply_tokens=400", "limits.turns=2")
    labelled = read_labelled(out).data
    assert len(set(labelled.table.unit)) == 14
    assert "B0KETTLE" in labelled.table.unit
    assert not json.loads((out / "summary.json").read_text())["turns/malformed"]


def test_report_sets_runs_side_by_side_and_keeps_text_as_text(labelled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = shutil.copytree(labelled, tmp_path / "[red]<b>", ignore=shutil.ignore_patterns("wandb"))
    for name, old, new in (
        ("run.json", '"instructions": ""', '"instructions": "<script>"'),
        ("summary.json", '"episodes/total": 400', '"episodes/total": 1234'),
    ):
        (other / name).write_text((other / name).read_text().replace(old, new))
    shown = invoke("report", labelled, other)
    assert re.search(
        r"labelled +\[red\]<b>.*<script>.*Episodes +400 +1,234.*Retry rate +\d", shown, re.DOTALL
    )
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page
    invoke("report", other)
    assert "is not a doomcut report" in invoke("report", other, "--out", other / "run.json", fails=True)
    assert "is not a doomcut run" in invoke("report", tmp_path, fails=True)


def test_calibrate_a_score_table(job, tmp_path):
    scores, out = tmp_path / "scores.csv", tmp_path / "cascade.json"
    as_frame(simulated_table(np.random.default_rng(0), 400)).to_csv(scores, index=False)
    assert "% of the generated" in invoke(
        "calibrate", scores, "--recall", "0.8", "--method", "paper", "--out", out
    )
    assert (Cascade.load(out).method, Cascade.load(out).recall) == ("paper", 0.8)
    assert "is not a cascade" in invoke("calibrate", scores, "--out", scores, fails=True)
    with pytest.raises(ValueError, match="has no probes"):
        Collector(job, out)


def test_a_mistake_gets_one_line(tmp_path):
    shown = doomcut("run", "quickstart", "env.tasks=['[red]x']", "--out", tmp_path / "out", fails=True)
    assert shown == "error: env: TextCraft has no task '[red]x'\n"
    assert not (tmp_path / "out").exists()
