"""Decides which CPUs and GPUs each worker gets, and refuses at once what the cluster cannot hold."""

import math
import os
from dataclasses import dataclass

from ..config import Config

Resources = dict[str, float]

_PRECISION = 10_000
"""Ray counts resources in these parts of one."""


@dataclass(frozen=True)
class Seat:
    """One worker's place."""

    index: int
    threads: int
    cpus: float
    gpus: float
    """Reserved from Ray, as `cpus` are."""
    share: float = 1.0
    """The part of each of its GPUs that is its own."""
    devices: tuple[str, ...] = ()
    """GPUs of the driver's machine that it uses without reserving them."""


def seat_workers(config: Config, nodes: list[Resources], private: bool) -> list[Seat]:
    """Place the workers on `nodes`, each a machine's totals. A ValueError says what is missing."""
    seats = _seats(config, nodes, private)
    if config.engine.weight_transfer == "nccl" and seats[0].share < 1:
        raise ValueError(
            "engine.weight_transfer=nccl needs a whole GPU for each worker, and these would share; "
            "lower workers.count, or unset engine.weight_transfer"
        )
    return seats


def check_transfer(config: Config, sender: str | None, receivers: list[str | None]) -> None:
    """Refuse GPUs on which a transfer would hang or fail halfway. None stands for a process without one."""
    if config.engine.weight_transfer == "ipc" and set(receivers) != {sender}:
        raise ValueError(
            "engine.weight_transfer=ipc needs the workers on the current GPU of the process that sends; "
            "set workers.devices to that one, or use nccl"
        )
    if config.engine.weight_transfer == "nccl" and any(receivers) and not sender:
        raise ValueError(
            "engine.weight_transfer=nccl needs a GPU for the process that sends, and it has none; "
            "unset engine.weight_transfer to send files"
        )
    gpus = [gpu for gpu in (sender, *receivers) if gpu]
    if config.engine.weight_transfer == "nccl" and len(set(gpus)) < len(gpus):
        raise ValueError(
            "engine.weight_transfer=nccl needs a GPU of its own for the process that sends and for each "
            "worker, but two of them share one; change workers.devices, or use ipc"
        )


def _seats(config: Config, nodes: list[Resources], private: bool) -> list[Seat]:
    workers = config.workers
    default_threads = max(1, int(_total(nodes, "CPU") // workers.count)) if private else 1
    threads = workers.threads or default_threads
    if workers.devices:
        return _on_devices(config, threads)
    cpus = workers.cpus or threads
    gpus = _gpus_each(config, _total(nodes, "GPU"))
    if private or not config.ray.autoscaling:
        _check_fit(workers.count, {"CPU": cpus, "GPU": gpus}, nodes)
    # Nobody else uses a private cluster, so reserving its CPUs could only make our own workers wait.
    reserved = 0 if private else cpus
    share = min(gpus or 1, 1)
    return [Seat(index, threads, cpus=reserved, gpus=gpus, share=share) for index in range(workers.count)]


def _gpus_each(config: Config, in_cluster: float) -> float:
    workers = config.workers
    if config.engine.device in ("cpu", "mps"):
        return 0
    if workers.tensor_parallel > 1:
        return workers.tensor_parallel
    if workers.gpus is not None:
        return workers.gpus
    if not in_cluster or config.ray.autoscaling:
        return 1 if in_cluster or config.engine.device == "cuda" else 0
    return _PRECISION // math.ceil(workers.count / in_cluster) / _PRECISION


def _check_fit(count: int, needs: Resources, nodes: list[Resources]) -> None:
    def room(node: Resources, name: str) -> float:
        have = round(node.get(name, 0) * _PRECISION)
        need = max(1, int(needs[name] * _PRECISION))
        if name == "GPU" and need < _PRECISION:  # a fraction cannot straddle two GPUs
            return have // _PRECISION * (_PRECISION // need)
        return have // need

    names = [name for name in needs if needs[name]]
    for name in names:
        wanted = count * needs[name]
        total = _total(nodes, name)
        if wanted > total + 1e-6:
            raise ValueError(
                f"{count} worker(s) with {needs[name]:g} {name} each need {wanted:g}, "
                f"and the Ray cluster has {total:g}: {wanted - total:g} {name} missing"
            )
    fitting = sum(min(room(node, name) for name in names) for node in nodes)
    if fitting < count:
        each = " and ".join(f"{needs[name]:g} {name}" for name in names)
        have = "; ".join(", ".join(f"{node.get(name, 0):g} {name}" for name in names) for node in nodes)
        raise ValueError(
            f"each worker needs {each} on one node, so {fitting} of {count} fit. The nodes have: {have}"
        )


def _on_devices(config: Config, threads: int) -> list[Seat]:
    workers = config.workers
    assert workers.devices is not None
    devices = list(map(str, workers.devices))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = list(filter(None, visible.split(",")))
        if max(workers.devices) >= len(names):
            raise ValueError(
                f"workers.devices names GPU {max(workers.devices)}, but CUDA_VISIBLE_DEVICES={visible}"
            )
        devices = [names[index] for index in workers.devices]
    size = workers.tensor_parallel
    groups = [tuple(devices[start : start + size]) for start in range(0, len(devices), size)]
    share = 1 / math.ceil(workers.count / len(groups))
    return [
        Seat(index, threads, cpus=0, gpus=0, share=share, devices=groups[index % len(groups)])
        for index in range(workers.count)
    ]


def _total(nodes: list[Resources], name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)
