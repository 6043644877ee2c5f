"""`make test-gpu` itself, on a CPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from support import REPOSITORY


def make(tmp_path, *settings, **variables):
    for name in ("ray", "vllm", "wandb"):
        (tmp_path / f"{name}.py").write_text(
            f"raise ModuleNotFoundError('No module named {name}', name='{name}')"
        )
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"GPU_OUT={tmp_path / 'out'}", *settings]
    env = os.environ | {"PYTHONPATH": str(tmp_path)} | variables
    return subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True, timeout=1800)


@pytest.mark.slow
def test_every_step_runs_without_ray_vllm_or_wandb(tmp_path):
    result = make(tmp_path, "DEVICE=cpu", "SIZE=tiny")
    assert result.returncode == 0, result.stdout + result.stderr
    passed = re.findall(r"^([a-z ]+): passed in", result.stdout, re.MULTILINE)
    assert passed == ["model", "doctor", "engine tests", "cascade", "benchmark"]
    assert "Throughput lost to the tap and the scorer" in result.stdout
    cascade = json.loads((tmp_path / "out" / "run" / "cascade.json").read_text())
    assert cascade["scorer"]["layer"] is not None, "without a probe, the benchmark would not time the tap"
    report = json.loads((tmp_path / "out" / "doctor.json").read_text())
    assert (report["finished"], report["failed"], report["config"]["runtime"]) == (True, [], "local")


def test_without_a_gpu_it_refuses_before_it_makes_anything(tmp_path):
    result = make(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode
    assert "there is no GPU that torch" in result.stderr
    assert not (tmp_path / "out").exists()


def test_it_names_the_packages_that_a_python_lacks(tmp_path):
    result = make(tmp_path, f"PYTHON={sys.executable} -S")
    assert result.returncode
    assert re.search(r"lacks .*scikit-learn.*make gpu-packages", result.stderr)
