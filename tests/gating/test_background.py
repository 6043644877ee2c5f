"""Refits in a process of their own."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
import psutil
import pytest

from doomcut import Gate
from doomcut.rollout.gating import schedule
from doomcut.rollout.gating.background import inline, refit_in_background, stop_refits
from support.gates import run, transcript


def scores_of(gate, episodes):
    rng = np.random.default_rng(0)
    return [run(gate, transcript(rng)).forecasts for _ in range(episodes)]


def test_by_default_another_process_refits_and_a_seed_repeats_the_run(monkeypatch):
    expected = scores_of(Gate(seed=1), 200)  # each of these fits ends at once
    assert any(expected)
    monkeypatch.setattr(schedule, "refit_in_background", refit_in_background)
    monkeypatch.setattr("doomcut.rollout.gating.refitting.fit_scorer", None)  # in this process only
    assert scores_of(Gate(seed=1), 200) == expected


def test_without_a_seed_a_slow_refit_holds_nobody(monkeypatch):
    spawns = iter([inline, lambda *_: Future()])
    monkeypatch.setattr(schedule, "refit_in_background", lambda *fit: next(spawns)(*fit))
    gate = Gate()
    assert scores_of(gate, 300)[-1]
    assert gate.snapshot().fits == 1
    assert next(spawns, None) is None


def test_an_event_loop_is_not_held_even_by_the_first_fit(monkeypatch):
    monkeypatch.setattr(schedule, "refit_in_background", lambda *_: Future())

    async def main():
        return scores_of(Gate(), 150)

    assert not any(asyncio.run(main()))


def test_a_job_that_is_resumed_again_and_again_still_learns(tmp_path):
    gate = Gate()
    rng = np.random.default_rng(0)
    for _ in range(12):
        for _ in range(10):
            run(gate, transcript(rng))
        gate.save(tmp_path)
        gate = Gate.load(tmp_path)
    assert gate.metrics()["gate/fits"] >= 1


def test_a_forked_daemon_gets_a_fitting_process_of_its_own():
    """Each worker of Gymnasium's `AsyncVectorEnv` is one."""
    parents_fitter = refit_in_background(os.getpid).result()
    context = multiprocessing.get_context("fork")
    child = context.Process(
        target=lambda: sys.exit(refit_in_background(os.getpid).result(60) == parents_fitter), daemon=True
    )
    child.start()
    child.join(100)
    assert child.exitcode == 0
    assert refit_in_background(os.getpid).result() == parents_fitter


def test_a_gate_learns_in_the_background_even_after_the_process_was_killed():
    try:
        os.kill(refit_in_background(os.getpid).result(), signal.SIGKILL)
        gate, rng = Gate(refit_every=50, spawn=refit_in_background), np.random.default_rng(0)
        deadline = time.monotonic() + 120
        while not gate.metrics()["gate/fits"] and time.monotonic() < deadline:
            run(gate, transcript(rng))
            time.sleep(0.01)
        assert gate.metrics()["gate/fits"] == 1
    finally:
        stop_refits()


@pytest.mark.parametrize("ending", ["os._exit(1)", "stop_refits()", "pass"])
def test_a_fit_in_progress_ends_with_its_caller(ending):
    program = (
        "import os, time\n"
        "from doomcut.rollout.gating.background import refit_in_background, stop_refits\n"
        "print(refit_in_background(os.getpid).result(), flush=True)\n"
        "refit_in_background(time.sleep, 1000)\n"
        f"{ending}\n"
    )
    # The output is a pipe that the fitting process inherits, so this returns only once that has ended too.
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    deadline = time.monotonic() + 20  # a process closes its pipes a moment before it is gone
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(int(ran.stdout)).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_child_of_multiprocessing_exits_after_a_refit():
    child = multiprocessing.get_context("spawn").Process(target=refit_in_background, args=(time.sleep, 1000))
    child.start()
    child.join(100)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0
