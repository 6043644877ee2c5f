"""Two Ray nodes on loopback. The second has logical GPUs, and cannot see the driver's folder."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil
import pytest
import yaml

from benchmarks.processes import NODE
from support.envs import gym_config
from support.models import tiny_llama, tiny_tokenizer

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent

HEAD = """
import json, os, sys
from doomcut.rollout.runtime.cluster import connected

with connected(None, cpus=2):
    import ray

    print(json.dumps([ray.get_runtime_context().gcs_address, dict(os.environ)]), flush=True)
    sys.stdin.read()
"""

DRIVER = """
import ray
from doomcut.rollout import Collector, load_config
from doomcut.rollout.runtime.cluster import connected
from doomcut.rollout.agent.tasks import draw_episodes
from support.models import assert_played_by, tiny_llama

def collector(*overrides):
    return Collector(load_config("job.yaml", overrides))

with connected(load_config("job.yaml").ray.address):
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    work, other = tmp_path_factory.mktemp("driver"), tmp_path_factory.mktemp("second-node")
    hidden = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', work]
    if sys.platform != "linux" or subprocess.run([*hidden, "true"]).returncode:
        pytest.skip("hiding a folder from a node needs mount namespaces")
    tiny_llama().save_pretrained(work / "model")
    tiny_tokenizer().save_pretrained(work / "model")
    (other / "ray_bootstrap_config.yaml").write_text("{}")
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        no_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        head = stack.enter_context(subprocess.Popen([sys.executable, "-c", HEAD], env=no_gpus, **pipes))
        address, env = json.loads(head.stdout.readline())  # with the settings that keep Ray on loopback
        del env["CUDA_VISIBLE_DEVICES"]
        start = [*hidden, sys.executable, "-c", NODE, address, "4", "2"]
        own = {"HOME": str(other), "DOOMCUT_CACHE": str(other / "cache")}
        second = stack.enter_context(psutil.Popen(start, env=env | own, cwd=other, **pipes))
        assert second.stdout.readline() == "joined\n"
        config = gym_config(
            "model", "Cue-v0", list("abcdef"), ray={"address": address}, episodes=60, runtime="ray"
        )
        (work / "job.yaml").write_text(yaml.dump(config))

        def run(*command):
            return subprocess.run(command, cwd=work, env=env, capture_output=True, text=True, timeout=600)

        yield run, work, other, second


def drive(cluster, program):
    result = cluster[0](sys.executable, "-c", DRIVER + program)
    assert result.returncode == 0, result.stderr


def test_a_run_uses_both_nodes_and_both_scorers(cluster):
    run, work, other, second = cluster
    settings = "workers.count=2", "engine.device=cpu", "gate.replicas=2", "calibration.episodes=240"
    settings += "calibration.promise=pool", "calibration.splits=1", "probes.layers=[2]", "workers.slots=16"
    result = run(BIN / "doomcut", "run", "job.yaml", *settings, "--out", "out")
    assert result.returncode == 0, result.stderr
    episodes = pd.read_parquet(work / "out" / "episodes")
    assert set(episodes[episodes.stop_reason == "aborted"].worker) == {0, 1}
    assert len(list(other.glob("cache/copy-*/model.safetensors"))) == 1
    ends = {
        end.ip
        for p in second.children(True)
        for c in p.net_connections()
        for end in (c.laddr, c.raddr)
        if end
    }
    assert {ip.removeprefix("::ffff:") for ip in ends} == {"127.0.0.1"}


def test_new_weights_reach_both_nodes(cluster):
    drive(
        cluster,
        """
    tiny_llama(seed=1).save_pretrained("checkpoint")
    with collector("workers.count=2", "engine.device=cpu") as running:
        assert len({worker.node for worker in running.workers}) == 2
        running.update_weights("checkpoint")
        episodes = list(running.play(draw_episodes(running.config, range(4))))
    assert {episode.worker for episode in episodes} == {0, 1}
    assert_played_by(tiny_llama(seed=1), episodes)
""",
    )


def test_workers_get_their_part_of_the_gpus_and_give_it_back(cluster):
    drive(
        cluster,
        """
    import os
    from contextlib import ExitStack, contextmanager
    from doomcut.rollout.runtime.worker_pool import WorkerPool

    @contextmanager
    def placed(*overrides):
        # Each worker's GPUs and node. No model is loaded, since torch cannot use a logical GPU.
        def where(_):
            return os.environ["CUDA_VISIBLE_DEVICES"], ray.get_runtime_context().get_node_id()

        with ExitStack() as cleanup:
            workers = WorkerPool(load_config("job.yaml", overrides), cleanup).workers
            yield ray.get([worker.handle.__ray_call__.remote(where) for worker in workers])

    def refusal(*overrides):
        try:
            collector(*overrides).start()
        except RuntimeError as error:
            return str(error)

    with placed("workers.count=3") as places:
        assert {gpus for gpus, _ in places} == {"0", "1"}
        assert ray.available_resources()["GPU"] == 0.5
        error = refusal("workers.gpus=1", "workers.start_timeout=2")
        assert "did not offer" in error and "1 GPU (0.5 free)" in error, error
        with placed("workers.devices=[3]") as shared:
            assert shared == [("3", ray.get_runtime_context().get_node_id())]

    with placed("workers.tensor_parallel=2", "workers.start_timeout=60") as [(gpus, _)]:
        assert sorted(gpus.split(",")) == ["0", "1"]

    import torch

    assert torch.cuda.is_available() or "the job is to run on a GPU, but" in refusal()
""",
    )


def test_asking_for_more_than_the_cluster_has_fails_at_once(cluster):
    result = cluster[0](
        BIN / "doomcut", "collect", "job.yaml", "workers.count=3", "workers.gpus=1", "--out", "more"
    )
    assert result.returncode == 1
    assert result.stderr.endswith("need 3, and the Ray cluster has 2: 1 GPU missing\n")


def test_a_job_outlives_a_whole_node(cluster):
    """The last test here, since it ends the second node."""
    drive(
        cluster,
        f"""
    import psutil
    from support.gates import flags_from

    with collector("workers.count=2", "gate.replicas=2", "workers.cpus=2", "engine.device=cpu") as running:
        stream = running.play(draw_episodes(running.config, range(100)))
        episodes = [next(stream) for _ in range(10)]
        for process in psutil.Process({cluster[3].pid}).children(recursive=True):
            process.kill()
        episodes += stream
        running.update_weights(tiny_llama(seed=1))
        running.sleep()
        running.wake()
        running.set_gate(flags_from(2).cascade)  # as `run` does midway
        later = list(running.play(draw_episodes(running.config, range(100, 130))))
    assert_played_by(tiny_llama(seed=1), later)
    assert {{episode.attempts for episode in later}} == {{1}}
    assert sum(episode.stop_reason == "aborted" for episode in later) > 15
    assert sorted(episode.spec.visit for episode in episodes) == list(range(100))
    assert [episode.error for episode in episodes if episode.error] == []
    assert len({{episode.worker for episode in episodes if episode.attempts > 1}}) == 1
""",
    )
