"""Each of doctor's checks passes on a sound job, and fails when the thing that it checks is broken."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import yaml

from doomcut.rollout import load_config
from doomcut.rollout.engines import Generation, Request, choice
from doomcut.rollout.engines.hf.engine import load_model
from doomcut.rollout.runtime.placement import Seat
from doomcut.rollout.runtime.worker import RolloutWorker
from doomcut.scripts.doctor import machine, nodes, training
from doomcut.scripts.doctor.checks import CHECKS, chosen, examine, run_check
from doomcut.scripts.doctor.job import Job
from doomcut.scripts.doctor.lines import Line, Result
from doomcut.scripts.doctor.machine import Cuda, Gpu
from doomcut.scripts.doctor.reference import Reference
from doomcut.scripts.doctor.report import write_report
from doomcut.scripts.doctor.traffic import Sample
from doomcut.scripts.doctor.worker import COMPILE_CACHES, ExaminedWorker
from support import REPOSITORY
from support.commands import DOOMCUT, invoke
from support.envs import gym_config

GIB = 2**30
ON_A_CPU = {"driver": "skip", "gpus": "skip"}


@pytest.fixture
def settings(tiny_model, tmp_path):
    def make(fault=None, **options):
        engine = {"device": "cpu", "step_tokens": 192}
        if fault:
            options |= {"fault": fault, "folder": str(tmp_path)}
            engine |= {"type": "custom", "factory": "support.broken_engines:Broken", "options": options}
        config = gym_config(tiny_model, "Cue-v0", ["a", "b"], engine=engine)
        config["limits"]["context_tokens"] = 512
        return config

    return make


@pytest.fixture
def doctor(settings, monkeypatch):
    """In this process. The first line of each check that was made, by its name."""
    for name in COMPILE_CACHES:
        monkeypatch.setenv(name, "")  # so that they are put back

    def run(only, *overrides, fault=None):
        with tempfile.TemporaryDirectory() as scratch:
            job = Job(load_config(settings(fault), overrides), Path(scratch))
            try:
                results = list(examine(chosen(only.split()), partial(run_check, job)))
            finally:
                job.close()
        assert all(line.remedy for result in results for line in result.lines if line.status == "FAIL")
        return {result.check: result.lines[0] for result in results}

    return run


def unusual(lines):
    return {name: line.status for name, line in lines.items() if line.status != "pass"}


def assert_fails(lines, name, pattern):
    assert [check for check, line in lines.items() if line.status == "FAIL"] == [name], lines
    assert re.search(pattern, lines[name].text), lines[name].text


def test_a_sound_job_passes_every_check_that_needs_no_gpu(doctor):
    lines = doctor("", "sampling={temperature: 0.7, top_k: 40, top_p: 0.9}")
    assert list(lines) == list(CHECKS)
    assert unusual(lines) == ON_A_CPU | {"kill": "skip"}
    assert "needs a GPU" in lines["gpus"].text
    assert "graph mode eager, 192 prefill tokens a pass, 4,096 KV tokens" in lines["warm-start"].text
    requests = "32 mixed requests, a chunked prompt of 209 tokens, 3 prefix hits, 3 preempted"
    assert lines["cold-requests"].text == requests


@pytest.mark.parametrize(
    "override",
    [
        "model.dtype=bfloat16",
        "engine.activations=observer",
        "sampling.top_k=1",
        "workers.slots=1",
        "engine.step_tokens=1000",
    ],
)
def test_other_sound_jobs_pass(doctor, override):
    assert unusual(doctor("cold-tap cold-logprobs adapter update", override)) == {}


def test_an_engine_is_held_to_the_limits_of_the_type_that_it_chose(doctor, monkeypatch):
    """On a GPU, vLLM runs a float32 checkpoint in 16 bits."""
    monkeypatch.setattr(choice, "load_model", lambda path, *_, **__: load_model(path, "cpu", "bfloat16"))
    assert unusual(doctor("cold-tap cold-logprobs")) == {}


def test_a_float32_checkpoint_takes_half_its_size_in_vllm_on_a_gpu(settings, tmp_path):
    def status(engine, *overrides):
        job = Job(load_config(settings(), overrides), tmp_path)
        job.idle_workers = lambda: SimpleNamespace(seats=[Seat(0, 1, 1, 1)])
        size = int(0.75 * job.weight_bytes)
        return nodes.judge_memory(job, engine, GIB, [Gpu("a", "L4", size, size)], 1).status

    assert status("vllm") == "pass"
    assert status("transformers") == status("vllm", "model.dtype=float32") == "FAIL"


def test_what_a_job_or_its_engine_lacks_is_skipped(doctor):
    bare = "engine.factory=support.broken_engines:Bare"
    lines = doctor("cold-tap cold-logprobs sleep update", bare, "gate.mode=off", fault="none")
    assert unusual(lines) == dict.fromkeys(["cold-tap", "sleep", "update"], "skip")
    assert "no preemption can be forced" in lines["cold-requests"].text
    assert_fails(doctor("sleep", bare, "training.sleep=true", fault="none"), "sleep", "no method sleep")


@pytest.mark.parametrize(
    ("fault", "only", "name", "pattern"),
    [
        ("cannot start", "cold-tap update tmpdir", "cold-start", "OSError: no answer"),
        ("small cache", "cold-start", "cold-start", "100 KV tokens: less than one episode's 512"),
        ("cannot start again", "warm-start", "warm-start", "OSError: no answer"),
        ("short replies", "cold-tap", "cold-requests", "3 tokens, where max_tokens was"),
        ("wrong layer", "cold-tap cold-logprobs", "cold-tap", r"layer (2.*layer 1|3.*layer 2)$"),
        ("no tap", "cold-tap cold-logprobs", "cold-tap", "missing"),
        ("wrong layer when warm", "cold-tap warm-tap", "warm-tap", "looks like layer"),
        ("wrong logprobs", "cold-tap cold-logprobs sleep update", "cold-logprobs", "0.05 nats"),
        ("wrong logprobs when warm", "cold-logprobs warm-logprobs", "warm-logprobs", "0.05 nats"),
        ("wrong after a prefix hit", "cold-logprobs", "cold-logprobs", "^prefix requests"),
        ("wrong when chunked", "cold-logprobs", "cold-logprobs", "^chunked requests"),
        ("wrong after a preemption", "cold-tap", "cold-tap", "wrong, in preempted requests"),
        ("slow tap", "speed", "speed", "tokens a second with the tap on"),
        ("forgets asleep", "sleep update", "sleep", "after waking, worker 0 is"),
        ("drops updates", "update", "update", "worker 0 still uses the old weights"),
        ("drops the second update", "update", "update", "was reverted, worker 0 is"),
        ("keeps its cache", "update", "update", "from transformers with the same change"),
        ("drops adapters", "update adapter", "adapter", "rank 8 was accepted, but worker 0 still uses"),
    ],
)
def test_a_broken_engine_fails_its_check_and_no_other(doctor, fault, only, name, pattern):
    assert_fails(doctor(only, fault=fault), name, pattern)


def test_warm_requests_are_checked_too(doctor):
    lines = doctor("warm-tap", fault="short replies")
    assert_fails(lines, "warm-requests", "max_tokens")
    assert lines["warm-tap"] == Line("skip", "warm-requests failed")


@pytest.mark.parametrize("fault", ["wrong layer", "drops updates"])
def test_the_limits_for_bfloat16_still_find_a_fault(doctor, monkeypatch, fault):
    monkeypatch.setattr(Job, "dtype", "bfloat16")
    assert list(unusual(doctor("cold-tap update", fault=fault)).values()) == ["FAIL"]


def test_an_environment_that_fails(doctor, tmp_path):
    env = "env.id=support.envs:Faulty-v0", f"env.kwargs={{folder: {tmp_path / 'gone'}}}"
    assert_fails(doctor("episodes", *env), "episodes", "an episode failed: FileNotFoundError")


def test_a_model_that_is_not_there_does_not_hide_the_nodes(doctor, tmp_path):
    lines = doctor("", f"model.name={tmp_path}")
    assert_fails(lines, "model", "holds no weights")
    assert {lines[name].status for name in ("matmul", "memory", "compiler", "tmpdir")} == {"pass"}
    assert lines["update"] == lines["warm-tap"] == Line("skip", "model failed")


def test_a_model_too_large_for_the_machine_is_not_loaded(doctor, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "vast")
    shape = json.loads((folder / "config.json").read_text()) | {"intermediate_size": 10**12}
    (folder / "config.json").write_text(json.dumps(shape))
    lines = doctor("memory tmpdir cold-start", f"model.name={folder}")
    assert unusual(lines) == {"memory": "FAIL", "tmpdir": "FAIL", "cold-start": "skip"}
    assert "two updates of the weights take" in lines["tmpdir"].text


def test_a_tmpdir_that_cannot_be_written(doctor, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("TMPDIR", str(tmp_path / "file"))
    assert_fails(doctor("tmpdir"), "tmpdir", "cannot be written: Not a directory")


def test_no_compiler_fails_a_job_on_vllm_and_warns_another(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert_fails(doctor("compiler", "engine.type=vllm"), "compiler", "cannot build a Python extension")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_fails(doctor("compiler", "engine.type=vllm"), "compiler", "neither gcc nor clang is on PATH")
    assert unusual(doctor("compiler")) == {"compiler": "warn"}


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_product(doctor, monkeypatch, factor):
    monkeypatch.setattr(torch, "matmul", lambda left, right: left @ right * factor)
    assert_fails(doctor("matmul"), "matmul", "relative error of (0.01|nan)")


@pytest.mark.skipif(bool(torch.version.cuda), reason="it is about a torch without CUDA")
@pytest.mark.parametrize(
    ("script", "device", "pattern"),
    [
        (None, "cuda", "asks for a GPU, and there is no NVIDIA driver"),
        (
            "echo '| NVIDIA-SMI 550.54 Driver Version: 550.54 CUDA Version: 12.4 |'",
            "auto",
            "12.4.*without CUDA",
        ),
        ("echo 'Driver/library version mismatch'; exit 18", "auto", "nvidia-smi fails: Driver/library"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_engine(doctor, tmp_path, monkeypatch, script, device, pattern):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    lines = doctor("driver matmul gpus memory compiler cold-start", f"engine.device={device}")
    assert_fails(lines, "driver", pattern)
    assert lines["cold-start"] == Line("skip", "driver failed")


def test_the_verdicts_on_invented_gpus():
    def job(*overrides, share=1.0):
        pool = SimpleNamespace(seats=[Seat(0, 1, 1, share, share)])
        config = load_config("quickstart", overrides)
        return SimpleNamespace(config=config, served_bytes=lambda *_: 15 * GIB, idle_workers=lambda: pool)

    def gpu(uuid, free=79):
        return Gpu(uuid, "H100", free * GIB, 80 * GIB)

    assert "built for CUDA 13.0, but the driver runs at most 12.8" in (
        nodes.judge_driver(Cuda("13.0", False, "12.8"), True).text
    )
    assert "can use no GPU" in nodes.judge_driver(Cuda("12.8", False, "12.4"), True).text
    assert nodes.judge_driver(Cuda("12.8", True, "12.4"), True).status == "pass"

    same = [[gpu("a")], [gpu("a")]]
    assert nodes.judge_gpus(job(), [[gpu("a")], [gpu("b")]]).status == "pass"
    assert nodes.judge_gpus(job(), same).status == "FAIL"
    assert nodes.judge_gpus(job(share=0.5), same).status == "warn"
    assert nodes.judge_gpus(job("workers.gpus=0.5", share=0.5), same).status == "pass"
    assert nodes.judge_gpus(job("workers.tensor_parallel=2"), [[gpu("a")]]).status == "FAIL"

    def memory(engine, free, *overrides, host=500):
        return nodes.judge_memory(job(*overrides), engine, host * GIB, [gpu("a", free), gpu("b")], 2)

    assert memory("vllm", 79).status == memory("transformers", 40).status == "pass"
    assert "vLLM is to take 72.0 GiB" in memory("vllm", 40).text
    assert "the weights take 15.0 GiB" in memory("transformers", 10).text
    assert memory("vllm", 79, host=20).status == "pass"
    assert memory("vllm", 79, "training.sleep=true", host=20).status == "FAIL"


@pytest.mark.parametrize(("asleep", "status"), [(70, "pass"), (5, "FAIL")])
def test_sleep_must_free_an_invented_gpu_for_the_trainer(doctor, monkeypatch, asleep, status):
    frees, taken = [5, asleep], []

    async def held_gpus(_):
        return [Gpu("a", "H100", (frees.pop(0) if frees else 70) * GIB, 80 * GIB)]

    monkeypatch.setattr(ExaminedWorker, "held_gpus", held_gpus)
    monkeypatch.setattr(machine, "allocate", lambda *arguments: taken.append(arguments))
    assert doctor("sleep")["sleep"].status == status
    assert taken == [(["cuda:0"], int(0.9 * 65 * GIB))] * (status == "pass")


def test_a_reference_in_several_parts_gives_the_same_gaps(settings, tiny_model):
    generation = Generation([5, 6], [-6.0, -6.0], True, 9, np.ones((1, 48), np.float32))
    samples = [Sample("mixed", Request("e", list(range(9)), 2, frozenset(), 0, (2,)), generation)]
    reference = Reference(load_config(settings()), tiny_model, "float32")
    for change in ("none", "perturbed", "adapter"):
        assert reference.compare(samples, change, ["cpu"] * 2) == reference.compare(samples, change, ["cpu"])


def test_doctor_s_worker_is_the_job_s_own():
    overridden = {name for name in vars(ExaminedWorker) if hasattr(RolloutWorker, name)}
    assert {name for name in overridden if not name.startswith("__")} == {"prepare"}


def test_workers_that_do_not_fit_the_cluster(doctor, ray_cluster):
    lines = doctor("workers matmul cold-start", "runtime=ray", "workers.count=500")
    assert_fails(lines, "workers", "500 worker.* missing")
    assert (lines["matmul"].status, lines["cold-start"].status) == ("pass", "skip")


def test_on_ray_a_killed_worker_plays_again_and_an_update_must_reach_both(doctor, ray_cluster):
    lines = doctor("kill update", "runtime=ray", "workers={count: 2, cpus: 0.1}", fault="one drops updates")
    assert_fails(lines, "update", "but worker [01] still uses the old weights")
    assert lines["kill"].status == "pass"


def test_a_process_that_outlives_its_worker(doctor, ray_cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(training, "ORPHAN_SECONDS", 0.5)
    lines = doctor("kill", "runtime=ray", fault="leaves a process")
    [pid] = [int(path.name.removeprefix("child-")) for path in tmp_path.glob("child-*")]
    assert_fails(lines, "kill", rf"\({pid}\) outlived a killed worker")
    assert not running(pid)


def running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_crash_and_a_hang_are_failures_that_hide_nothing_and_leave_nothing(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    (tmp_path / "job.yaml").write_text(
        yaml.dump(settings("crashes asleep and update hangs and leaves a process"))
    )
    shown = invoke("doctor", "job.yaml", "--only=sleep,update,adapter", "--timeout=15", fails=True)
    assert re.search(r"FAIL  sleep +it crashed: its process got the signal 11", shown)
    assert re.search(r"FAIL  update +it hangs: no answer in 15 s\n +The JSON file shows", shown)
    assert re.search(r"pass  adapter ", shown)

    report = json.loads((tmp_path / "doomcut-doctor.json").read_text())
    assert (report["finished"], report["failed"]) == (True, ["sleep", "update"])
    crash, hang, _ = (check["log"] for check in report["checks"])
    assert re.search(r"broken_engines.py.* in sleep", crash)
    assert "in update_weights" in hang
    children = [int(path.name.removeprefix("child-")) for path in tmp_path.glob("child-*")]
    assert len(children) == 3
    assert not any(map(running, children))
    assert not list(scratch.glob("doomcut*"))


@pytest.mark.slow
def test_nothing_outlives_a_doctor_that_is_killed(settings, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.dump(settings("update hangs and leaves a process")))
    with subprocess.Popen([DOOMCUT, "doctor", "job.yaml", "--only=update"], cwd=tmp_path) as command:
        while not list(tmp_path.glob("child-*")) and command.poll() is None:
            time.sleep(0.1)
        started = psutil.Process(command.pid).children(recursive=True)
        command.kill()
    deadline = time.monotonic() + 60
    while any(running(process.pid) for process in started) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(started) >= 2
    assert not any(running(process.pid) for process in started)
    assert not json.loads((tmp_path / "doomcut-doctor.json").read_text())["finished"]


def test_the_report_holds_no_secret(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    monkeypatch.setenv("VLLM_API_KEY", "short")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("UNRELATED", "private-value")
    source = settings(
        "none", api_key="in-the-options", server="https://me:pa55word@host.invalid/v1?sig=abc123"
    )
    source["env"] |= {"tasks": ["private task"], "kwargs": {"headers": {"Authorization": "in-the-kwargs"}}}
    config = load_config(source, ["wandb.entity=private-team"])
    log = (
        "401 from-the-environment in-the-options in-the-kwargs hf_AbCdEfGhIjKlMnOpQrSt Bearer abc.def.ghi.jkl"
    )
    log += f" password=hunter2hunter2 {Path.home()}/code/a.py in hf_hub_download_to_cache_dir"
    line = Line("FAIL", log, facts={"worst": float("inf"), "tokens_a_second_on": 5.0})
    write_report(tmp_path / "a.json", config, [Result("cold-start", [line], log=log)], True)
    text = (tmp_path / "a.json").read_text()
    secrets = r'from-the|in-the-|"short"|private|pa55word|abc123|hf_Ab|abc\.def|hunter2'
    assert re.findall(secrets, text) == []
    assert "~/code/a.py in hf_hub_download_to_cache_dir" in text
    report = json.loads(text)
    assert report["variables"]["NCCL_DEBUG"] == "INFO"
    assert report["config"]["limits"]["context_tokens"] == 512
    assert report["config"]["engine"]["options"]["server"] == "https://<hidden>@host.invalid/v1?<hidden>"
    assert report["checks"][0]["lines"][0]["facts"] == {"worst": "inf", "tokens_a_second_on": 5.0}


def test_mistakes_are_named_before_anything_starts(tmp_path):
    assert "there is no check 'tap'; the checks are model," in invoke(
        "doctor", "quickstart", "--only=tap", fails=True
    )
    (precious := tmp_path / "job.yaml").write_text("episodes: 1")
    assert "was not written by doctor" in invoke("doctor", "quickstart", "--out", precious, fails=True)
    assert precious.read_text() == "episodes: 1"


def test_the_manual_has_every_check():
    page = (REPOSITORY / "docs" / "reference" / "doctor.md").read_text()
    assert [name for name in CHECKS if f"`{name}`" not in page] == []
