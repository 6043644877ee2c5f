"""The benchmark of the forecast runs, at a toy size."""

import json
from functools import partial

import numpy as np
import pytest

from benchmarks import forecast
from doomcut import Gate
from doomcut.rollout.gating.background import inline
from support.gates import transcript


def write_logs(file, with_steps):
    rng = np.random.default_rng(0)
    logs = [transcript(rng, f"task {number // 4 % 50}") for number in range(400)]
    if with_steps:
        logs = [log | {"step": number // 20} for number, log in enumerate(logs)]
    file.write_text("".join(f"{json.dumps(log)}\n" for log in logs))
    return file


def test_a_forecast_from_half_a_run_is_near_the_live_gate(tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "Gate", partial(Gate, spawn=inline))  # this spares a process
    [run] = forecast.stored_runs(write_logs(tmp_path / "job.jsonl", with_steps=True))
    name, episodes, _, _, live, error, *_ = forecast.compare(run, seeds=1)
    assert (name, episodes) == ("job", "400")
    assert float(live.split()[0]) > 5  # or else a forecast of nothing would pass
    assert abs(float(error)) < 5


def test_logs_without_steps_are_dealt_with_and_without_revisits(tmp_path):
    whole, revisited = forecast.stored_runs(write_logs(tmp_path / "job.jsonl", with_steps=False))
    assert [len(group) for step in whole.steps for group in step] == [8] * 50
    assert [len(group) for step in revisited.steps for group in step] == [4] * 100


def test_it_needs_a_job():
    with pytest.raises(ValueError, match="name some files"):
        forecast.main()
