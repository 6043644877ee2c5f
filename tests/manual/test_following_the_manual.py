"""Every block of the README and the tutorials, as it is written, in a copy of the checkout and a new venv.

The tests share that venv, and run in order: first with the light install, and then with the full one.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata

import pandas as pd
import pytest
from huggingface_hub.constants import HF_HOME

from support import REPOSITORY
from support.manual import Reader, blocks

pytestmark = pytest.mark.manual

CLUSTER = """
import json, os, sys, tempfile
from pathlib import Path
from doomcut.rollout.runtime.cluster import connected
from benchmarks.processes import start_node

with connected(None, cpus=1), tempfile.TemporaryDirectory() as home:
    import ray

    address = ray.get_runtime_context().gcs_address
    with start_node(address, 1, Path(home)):
        print(json.dumps(dict(os.environ, RAY_ADDRESS=address)), flush=True)
        sys.stdin.read()
"""


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "doomcut"
    venv = tmp_path_factory.mktemp("venv")
    # Other tests run meanwhile, and a file that Python is writing into `__pycache__` would vanish.
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "build", "runs", "*.egg-info")
    shutil.copytree(REPOSITORY, folder, ignore=leftovers)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "COLUMNS")}
    env["PATH"] = f"{venv}/bin:{env['PATH']}"
    env["HF_HOME"] = HF_HOME
    env["PIP_COMPILE"] = "0"  # most of what pip would compile is never imported
    return Reader(folder, env)


@pytest.fixture(scope="module")
def with_torch(reader):
    """As the page on installing advises, it removes the light install, and takes this machine's torch."""
    reader.run("pip", "uninstall", "-y", "doomcut-light")
    reader.run("pip", "install", "-q", f"torch=={metadata.version('torch')}")
    return reader


@contextmanager
def on_two_nodes(reader):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": reader.folder, "env": reader.env}
    with subprocess.Popen(["python", "-c", CLUSTER], **options) as cluster:
        yield replace(reader, env=json.loads(cluster.stdout.readline()))


def installed(reader):
    reader.run("pip", "list", "--format=json")
    return {package["name"] for package in json.loads(reader.output)}


def test_ci_runs_the_readme_s_test_command():
    _, test = blocks("README.md")[0].text.splitlines()
    lines = (REPOSITORY / ".ci" / "run").read_text().splitlines()
    assert any(set(test.split()) <= set(line.split()) for line in lines if line.startswith("make "))


@pytest.mark.long
def test_the_gate_leads_in_the_quickstart(tmp_path):
    quickstart, _ = blocks("README.md")[0].text.splitlines()
    folders = {"OUT": str(tmp_path / "run"), "POLICY": str(tmp_path / "policy")}
    reader = Reader(REPOSITORY, os.environ | folders)
    reader.run("bash", "-ec", quickstart)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["episodes/aborted"] > 10
    ours = re.search(r"Turn aborts on.*: ([\d.]+) times the successes per token", reader.output)
    simple = re.search(r"best simple rule, at its own best limit, gives (\d+\.\d+)", reader.output)
    assert float(ours[1]) > float(simple[1])
    assert (tmp_path / "run" / "report.html").exists()


def test_the_readme_with_the_light_install(reader):
    _, logs, loop, _ = blocks("README.md")  # the last is a change to the TRL tutorial's script
    reader.follow(logs)
    assert "The job: training" in reader.output and "times cheaper" in reader.output
    reader.follow(loop)
    assert all(float(figure) > 0.2 for figure in reader.output.split())


def test_the_tutorial_on_logs(reader):
    for block in blocks("docs/tutorials/logs.md"):
        reader.follow(block)
    assert installed(reader) & {"doomcut", "doomcut-light", "torch", "ray", "transformers"} == {
        "doomcut-light"
    }


def test_the_tutorial_on_trl(with_torch):
    steps = blocks("docs/tutorials/trl.md")
    for block in steps:
        with_torch.follow(block)
    metrics = dict(line.split() for line in with_torch.output.splitlines() if line.count(" ") == 1)
    assert float(metrics["episodes/aborted"]) > 50
    assert float(metrics["recall/estimated"]) >= 0.9
    assert "Estimated net speed-up" in with_torch.output.splitlines()[-1]

    # The README's change is the tutorial's last one again, so two steps are enough to show that it works.
    script = next(block for block in steps if block.title == "train.py")
    with_torch.follow(
        replace(script, text=script.text.replace("max_steps=20", "max_steps=2, logging_steps=1"))
    )
    with_torch.follow(replace(blocks("README.md")[-1], title="train.py"))
    with_torch.run("python", "train.py")
    assert "doomcut/verdict/seconds_saved_estimated" in with_torch.output


def test_the_tutorial_on_a_cluster(with_torch):
    steps = blocks("docs/tutorials/cluster.md")
    first = next(index for index, block in enumerate(steps) if "ray.address=auto" in block.text)
    for block in steps[:first]:
        with_torch.follow(block)
    with on_two_nodes(with_torch) as reader:
        for block in steps[first:]:
            reader.follow(block)
    episodes = pd.read_parquet(reader.folder / "runs" / "cluster" / "episodes")
    assert set(episodes[episodes.stop_reason == "aborted"].worker) == {0, 1}
