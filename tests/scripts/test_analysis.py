"""The commands on a user's own table of scores."""

import re

import numpy as np
import pandas as pd
import pytest

from benchmarks.invented_scores import as_frame, simulated_table
from doomcut.calibration import Cascade
from support.commands import invoke


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["<b>scores.csv", "other.csv"]):
        frame = as_frame(simulated_table(np.random.default_rng(seed), 800, 2))
        frame.assign(task=frame.task + name).to_csv(tmp_path / name, index=False)


def test_evaluate_and_report(tmp_path):
    shown = invoke("evaluate", "<b>scores.csv", "--splits", 4, "--out", "out")
    assert "Turn aborts on" in shown and "doomcut calibrate '<b>scores.csv' --recall" in shown
    results = pd.read_csv(tmp_path / "out" / "results.csv")
    assert set(results.target) > {0.9, 0.92, 0.95, 0.97}
    page = (tmp_path / "out" / "report.html").read_text()
    for words in ("high confidence", "one turn", "even budgets", "turn cap", "oracle", "Turn aborts on"):
        assert words in page
    assert "&lt;b&gt;scores.csv" in page and "<b>" not in page
    assert set(re.findall(r'(?:src|href)="([^,"]*)', page)) == {"data:image/png;base64"}
    assert "out: Turn aborts on" in invoke("report", "out")
    assert "holds none" in invoke("evaluate", "other.csv", "--for", "training", "--out", "new", fails=True)
    assert "is not empty" in invoke("evaluate", "other.csv", "--out", ".", fails=True)
    assert "applies to a run" in invoke("evaluate", "other.csv", "--judge", "x", "--out", "new", fails=True)


def test_calibrate_and_certify(tmp_path):
    invoke("calibrate", "<b>scores.csv", "--method", "certified", "--delta", 1e-4, "--out", "c.json")
    assert Cascade.load(tmp_path / "c.json").delta == 1e-4
    assert "0.9 is certified" in invoke("certify", "c.json", "other.csv")
    few = pd.concat(
        pd.read_csv(tmp_path / name).query("episode < 20") for name in ("other.csv", "<b>scores.csv")
    )
    few.iloc[0, few.columns.get_loc("score")] = np.nan
    few.to_csv(tmp_path / "few.csv")
    shown = invoke("certify", "c.json", "few.csv", fails=True)
    for words in ("is not certified", "Left out: 20 episodes", "without a score: 1."):
        assert words in shown


def test_plan():
    shown = invoke("plan", "--success-rate", 0.5, "--recall", 0.99)
    assert re.search(r"on average +198 .*with probability 0.95 +598 ", shown, re.DOTALL)
    assert "such as 0.3" in invoke("plan", "--success-rate", 30, fails=True)
