import asyncio

import pytest
import torch

from doomcut.rollout import load_config
from doomcut.rollout.engines.devices import find_device
from doomcut.rollout.runtime.folders import Folder
from doomcut.rollout.runtime.placement import Seat, check_transfer, seat_workers
from doomcut.rollout.runtime.plan import Plan
from doomcut.rollout.runtime.worker import RolloutWorker

NODE = {"CPU": 8, "GPU": 4}


def seats(nodes, *overrides, private=False):
    return seat_workers(load_config("quickstart", overrides), nodes, private)


def test_workers_share_out_the_cluster():
    assert seats([{"CPU": 8}], private=True)[1] == Seat(1, threads=4, cpus=0, gpus=0)
    assert seats([NODE])[0] == Seat(0, threads=1, cpus=1, gpus=1)
    assert seats([NODE], "workers.count=12", "workers.cpus=0.5")[0] == Seat(0, 1, 0.5, 0.3333, share=0.3333)
    assert seats([NODE], "workers.gpus=0.25")[0].share == 0.25
    assert seats([NODE], "workers.tensor_parallel=2")[0] == Seat(0, 1, 1, gpus=2, share=1)
    assert seats([NODE], "engine.device=cpu")[0].gpus == 0
    assert seats([{"CPU": 0}], "engine.device=cuda", "ray.autoscaling=true")[0].gpus == 1


@pytest.mark.parametrize(
    ("nodes", "overrides", "message"),
    [
        ([{"CPU": 8}], ["engine.device=cuda"], "need 2, and the Ray cluster has 0: 2 GPU missing"),
        ([NODE], ["workers.count=6", "workers.gpus=1"], "2 GPU missing"),
        ([NODE], ["workers.threads=6"], "4 CPU missing"),
        ([NODE, NODE], ["workers.count=1", "workers.tensor_parallel=8"], "8 GPU on one node, so 0 of 1 fit"),
        ([NODE], ["workers.count=5", "workers.gpus=0.6"], "4 of 5 fit"),
        ([{"CPU": 8}, {"CPU": 1, "GPU": 4}], [], "1 of 2 fit. The nodes have: 8 CPU, 0 GPU; 1 CPU, 4 GPU"),
        ([NODE], ["workers.devices=[0,1,2]", "workers.tensor_parallel=2"], "multiple of tensor_parallel"),
        ([NODE], ["workers.tensor_parallel=2", "engine.type=transformers"], "need engine.type=vllm"),
        ([NODE], ["engine.weight_transfer=ipc"], "the trainer's one GPU"),
        ([NODE], ["gate.replicas=3"], "cannot exceed workers.count"),
    ],
)
def test_what_is_missing_is_named(nodes, overrides, message):
    with pytest.raises(ValueError, match=message):
        seats(nodes, *overrides)


def test_devices_are_numbered_as_the_trainer_sees_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    paired = seats([NODE], "workers.devices=[0,1,2,3]", "workers.tensor_parallel=2")
    assert [(seat.devices, seat.gpus, seat.share) for seat in paired] == [
        (("4", "5"), 0, 1),
        (("6", "7"), 0, 1),
    ]
    assert [(seat.devices, seat.share) for seat in seats([NODE], "workers.devices=[1]")] == [
        (("5",), 0.5)
    ] * 2
    with pytest.raises(ValueError, match="names GPU 4, but CUDA_VISIBLE_DEVICES=4,5,6,7"):
        seats([NODE], "workers.devices=[4]")


@pytest.mark.parametrize(
    "overrides", [["workers.gpus=0.5"], ["workers.count=5", "workers.cpus=1"], ["workers.devices=[1]"]]
)
def test_nccl_is_refused_where_workers_share_a_gpu(overrides, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert len(seats([NODE], "engine.weight_transfer=nccl")) == 2
    with pytest.raises(ValueError, match="nccl needs a whole GPU for each worker"):
        seats([NODE], "engine.weight_transfer=nccl", *overrides)


def test_a_transfer_is_refused_between_the_wrong_gpus():
    nccl = load_config("quickstart", ["engine.weight_transfer=nccl"])
    ipc = load_config("quickstart", ["engine.weight_transfer=ipc", "workers.devices=[0]"])
    check_transfer(nccl, "a", ["b", "c"])
    check_transfer(ipc, "a", ["a", "a"])
    with pytest.raises(ValueError, match="two of them share one"):
        check_transfer(nccl, "a", ["b", "a"])
    with pytest.raises(ValueError, match="the process that sends, and it has none"):
        check_transfer(nccl, None, ["b"])
    with pytest.raises(ValueError, match="current GPU of the process that sends"):
        check_transfer(ipc, "a", ["b"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="it has a GPU")
@pytest.mark.parametrize("seat", [Seat(0, 1, 1, gpus=0.5), Seat(0, 1, 0, 0, devices=("0",))])
def test_a_worker_that_cannot_use_its_gpu_stops_before_it_looks_for_the_model(seat):
    worker = RolloutWorker(load_config("quickstart", ["runtime=local"]), seat)
    with pytest.raises(ValueError, match=r"is to run on a GPU, but .*set engine\.device=cpu"):
        asyncio.run(worker.prepare(Plan(Folder("/no/such/model", ("config.json",), ""), ())))


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr("torch.cuda.init", too_old)
    assert find_device("cpu") == "cpu"
    with pytest.raises(ValueError, match=r"too old \(found version 12040\).*nvidia-smi shows CUDA 13\.0"):
        find_device("auto")
