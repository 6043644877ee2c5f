import os

import pytest

from doomcut.rollout.gating import schedule
from doomcut.rollout.gating.background import inline
from doomcut.rollout.runtime.process import collect_garbage_seldom
from support import REPOSITORY

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    OMP_NUM_THREADS="1",  # idle threads spin, and starve the Ray workers beside them
    # Ray gives its workers the niceness 15, at which a test beside them leaves them 3% of a core.
    RAY_worker_niceness="0",
    # Ray workers must find the test environments and the benchmarks.
    PYTHONPATH=os.pathsep.join([str(REPOSITORY / "tests"), str(REPOSITORY)]),
)
collect_garbage_seldom()


@pytest.fixture(scope="session", autouse=True)
def scratch_caches(tmp_path_factory):
    for name in ("DOOMCUT_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(scope="session", autouse=True)
def gates_repeat_without_a_seed():
    """Fits end at once and draws take no entropy, or a test's results would differ from run to run.

    A gate still takes each fit up at its usual count. `test_background.py` and `test_draws.py` undo this.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "refit_in_background", inline)
        patch.setattr(schedule, "warm_up", lambda: None)
        patch.setattr("doomcut.rollout.gating.gate.fresh_entropy", tuple)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.models import tiny_llama, tiny_tokenizer

    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_llama().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def ray_cluster():
    """One private cluster for the tests that run collectors in this process."""
    from doomcut.rollout.runtime.cluster import connected

    with connected(None):
        yield


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.slow)])
def runtime(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


def pytest_itemcollected(item):
    if "ray_cluster" in item.fixturenames:
        item.add_marker(pytest.mark.slow)
