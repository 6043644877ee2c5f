import pytest

from doomcut.rollout import load_config
from doomcut.rollout.runtime.placement import Seat, seat_workers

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
