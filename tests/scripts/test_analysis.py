"""The commands on a user's own table of scores."""

import os
import re

import numpy as np
import pandas as pd
import pytest

from benchmarks.invented_scores import as_frame, simulated_table
from doomcut.calibration import Cascade
from support.commands import doomcut


@pytest.fixture
def light(tmp_path):
    """An environment in which torch and Ray cannot be imported."""
    for name in ("torch", "ray", "transformers", "wandb"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    for seed, name in enumerate(["<b>scores.csv", "other.csv"]):
        frame = as_frame(simulated_table(np.random.default_rng(seed), 800, 2))
        frame.assign(task=frame.task + name).to_csv(tmp_path / name, index=False)
    return {"env": os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "120"}, "cwd": tmp_path}


@pytest.mark.slow
def test_evaluate_and_report(light, tmp_path):
    shown = doomcut("evaluate", "<b>scores.csv", "--splits", 2, "--out", "out", **light)
    for words in ("high confidence", "one turn", "even budgets", "turn cap", "oracle", "Turn aborts on"):
        assert words in shown
    results = pd.read_csv(tmp_path / "out" / "results.csv")
    assert set(results.target) > {0.9, 0.92, 0.95, 0.97}
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;scores.csv" in page and "<b>" not in page
    assert set(re.findall(r'(?:src|href)="([^,"]*)', page)) == {"data:image/png;base64"}
    assert "out: Turn aborts on" in doomcut("report", "out", **light)
    assert "is not empty" in doomcut("evaluate", "other.csv", "--out", ".", fails=True, **light)
    assert "applies to a run" in doomcut(
        "evaluate", "other.csv", "--auditor", "x", "--out", "new", fails=True, **light
    )


@pytest.mark.slow
def test_calibrate_and_certify(light, tmp_path):
    doomcut(
        "calibrate", "<b>scores.csv", "--method", "certified", "--delta", 1e-4, "--out", "c.json", **light
    )
    assert Cascade.load(tmp_path / "c.json").delta == 1e-4
    assert "0.9 is certified" in doomcut("certify", "c.json", "other.csv", **light)
    few = pd.concat(
        pd.read_csv(tmp_path / name).query("episode < 20") for name in ("other.csv", "<b>scores.csv")
    )
    few.iloc[0, few.columns.get_loc("score")] = np.nan
    few.to_csv(tmp_path / "few.csv")
    shown = doomcut("certify", "c.json", "few.csv", fails=True, **light)
    for words in ("is not certified", "Left out: 20 episodes", "without a score: 1."):
        assert words in shown


def test_plan(light):
    shown = doomcut("plan", "--success-rate", 0.5, "--recall", 0.99, **light)
    assert re.search(r"on average +198 .*with probability 0.95 +598 ", shown, re.DOTALL)
    assert "such as 0.3" in doomcut("plan", "--success-rate", 30, fails=True, **light)
