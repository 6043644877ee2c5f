"""Refits in a process of their own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from doomcut import Gate
from doomcut.rollout.gating.background import refit_in_background, stop_refits
from support.gates import run, transcript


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


@pytest.mark.parametrize("ending", ["os._exit(1)", "stop_refits()"])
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
    fitter = int(ran.stdout)
    assert not psutil.pid_exists(fitter) or psutil.Process(fitter).status() == psutil.STATUS_ZOMBIE


def test_a_child_of_multiprocessing_exits_after_a_refit():
    child = multiprocessing.get_context("spawn").Process(target=refit_in_background, args=(time.sleep, 1000))
    child.start()
    child.join(100)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0
