"""Measurements of the machine that this process runs on. nodes.py judges them."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import torch

PACKAGES = ("doomcut", "torch", "transformers", "vllm", "ray", "triton", "peft", "trl", "verl", "numpy")
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    free: int
    total: int


@dataclass(frozen=True)
class Cuda:
    torch_version: str | None
    """The CUDA that torch was built for."""
    usable: bool
    driver_version: str | None = None
    """The newest CUDA that the driver runs."""
    complaint: str = ""
    """What nvidia-smi said, if it is there and failed."""


def node() -> tuple[str, str]:
    """Return the host's name, and Ray's id for it, since rented machines often share a name."""
    ray = sys.modules.get("ray")
    return (
        socket.gethostname(),
        ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else "",
    )


def packages() -> dict[str, str]:
    found = {}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def cuda() -> Cuda:
    ours = torch.version.cuda, torch.cuda.is_available()  # pyright: ignore[reportAttributeAccessIssue]
    if not shutil.which("nvidia-smi"):
        return Cuda(*ours)
    said = subprocess.run(["nvidia-smi"], capture_output=True, text=True, errors="replace")
    if said.returncode:
        return Cuda(*ours, complaint=(said.stdout + said.stderr).strip().partition("\n")[0] or "no output")
    version = re.search(r"CUDA[\w ]* Version *: *(\d+\.\d+)", said.stdout)
    return Cuda(*ours, driver_version=version[1] if version else None)


def gpus(count: int) -> list[Gpu]:
    """The first `count` that this process sees. Asking takes some memory on each, so the rest are let be."""
    found = []
    for index in range(min(count, torch.cuda.device_count())):
        properties = torch.cuda.get_device_properties(index)
        found.append(Gpu(str(properties.uuid), properties.name, *torch.cuda.mem_get_info(index)))
    return found


def matmul_error(device: str, dtype: str) -> float:
    """Return the error of a matrix product, relative to the same product in float64 on the CPU."""
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).to(
        getattr(torch, dtype)
    )
    expected = torch.from_numpy(left.double().numpy() @ right.double().numpy())
    actual = torch.matmul(left.to(device), right.to(device)).cpu().double()
    return float((actual - expected).norm() / expected.norm())


def free_memory() -> int:
    """psutil sees the whole machine, of which a container may have only a part."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # not in a container, or in one without a limit
        used = dict(map(str.split, (CGROUP / "memory.stat").read_text().splitlines()))["anon"]
        free = min(free, int((CGROUP / "memory.max").read_text()) - int(used))
    return free


def compiler_problem() -> str | None:
    """Triton builds its launchers as Python extensions in C, and Inductor its CPU kernels in C++."""
    for variable, names, source in (("CC", ("gcc", "clang"), "a.c"), ("CXX", ("g++", "clang++"), "a.cpp")):
        command = shlex.split(os.environ.get(variable, "")) or list(filter(shutil.which, names))[:1]
        if not command:
            return f"neither {' nor '.join(names)} is on PATH"
        if not shutil.which(command[0]):
            return f"{variable} is {command[0]}, which cannot be run"
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, source).write_text("#include <Python.h>\nint one(void) { return 1; }\n")
            flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", source, "-o", "a.so"]
            said = subprocess.run(
                command + flags, cwd=scratch, capture_output=True, text=True, errors="replace"
            )
        if said.returncode:
            errors = [line for line in said.stderr.splitlines() if "error" in line]
            return f"{command[0]} cannot build a Python extension: {(errors or ['no message'])[0]}"
    return None


def scratch_room() -> tuple[str, int, str | None]:
    """TMPDIR, its free bytes, and why it cannot be written. Python would silently pass over a bad one."""
    folder = os.environ.get("TMPDIR") or "/tmp"
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(2**20))
        return folder, shutil.disk_usage(folder).free, None
    except OSError as error:
        return folder, 0, error.strerror or str(error)


def allocate(devices: list[str], size: int) -> None:
    """What a trainer does while the workers sleep. On a GPU, torch then keeps the memory in its cache."""
    for device in devices:
        torch.ones(size, dtype=torch.uint8, device=device)[-1].item()


Process = tuple[int, float]
"""Its id and its start, since ids are used again."""


def family() -> list[Process]:
    """This process, and all that it has started."""
    own, found = psutil.Process(), []
    for process in [own, *own.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            found.append((process.pid, process.create_time()))
    return found


def alive(processes: list[Process]) -> list[psutil.Process]:
    found = []
    for pid, start in processes:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if abs(process.create_time() - start) < 1 and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
