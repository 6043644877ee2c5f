"""The first release's import paths, manual and examples, taken from git and run against today's code."""

import os
import subprocess
import sys
from importlib import import_module

import pytest

from support import REPOSITORY

COMMIT = "f49f4b3"
FOLDERS = ("calibration", "configs", "envs", "probes", "rollout", "scripts")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {COMMIT}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def test_every_module_imports_by_its_old_path(release):
    paths = [path.relative_to(release) for folder in FOLDERS for path in (release / folder).rglob("*.py")]
    assert len(paths) > 140
    for path in paths:
        try:
            import_module(".".join(["doomcut", *path.with_suffix("").parts]).removesuffix(".__init__"))
        except ModuleNotFoundError as error:
            assert error.name in ("verl", "vllm", "transfer_queue"), path
    assert import_module("doomcut.rollout.cluster") is import_module("doomcut.rollout.runtime.cluster")


def test_its_surface_is_still_pinned(release):
    old, new = (
        set((root / "tests" / "surface.txt").read_text().splitlines()) for root in (release, REPOSITORY)
    )
    assert old <= new


@pytest.mark.slow
def test_its_manual_its_examples_and_its_stored_files(release):
    """Its own tests run them. They start their own Ray."""
    # The one change: a job that asks for a GPU used to run on the CPU without one, and is now refused.
    page = release / "docs" / "engines.md"
    page.write_text(page.read_text().replace('"workers.devices=[0]", ', ""))
    tests = [
        "tests/test_docs.py",
        "tests/test_stored.py",
        "tests/trainers/test_training_collector.py::test_the_ppo_example",
        "tests/trainers/test_trl.py::test_the_recipe_trains_when_shrunk_to_a_cpu",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
    command = [sys.executable, "-m", "pytest", "-q", *tests]
    result = subprocess.run(command, cwd=release, env=env, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout[-5000:]
