"""The processes that the fault and memory benchmarks start and watch. All of them stay on loopback."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# `ray start` adds no node under the setting that keeps Ray on loopback.
NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

size = {"num_cpus": int(sys.argv[2]), "num_gpus": int(sys.argv[3]), "object_store_memory": 2**28}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
ports["node_manager_port"] = int(sys.argv[4]) if sys.argv[4:] else 0
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **size, **ports), head=False)
print("joined", flush=True)
sys.stdin.read()
"""
"""A program of the head's address, CPUs, logical GPUs and optional port. It is a node until input closes."""

_used_ports: set[int] = set()


def _new_port() -> int:
    """Ray's head backs off from a dead node's port, and so takes a new node on that port for dead too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _used_ports:
            _used_ports.add(port)
            return port


def start_node(address: str, cpus: int, home: Path) -> psutil.Popen:
    """Call it inside `connected`, whose settings and token it inherits."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    command = [sys.executable, "-c", NODE, address, str(cpus), "0", str(_new_port())]
    env = os.environ | {"HOME": str(home)}
    node = psutil.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    if node.stdout.readline() != "joined\n":
        raise RuntimeError("a second Ray node did not start")
    return node


def kill_tree(root: psutil.Process) -> None:
    for process in (*root.children(recursive=True), root) if root.is_running() else ():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    root.wait()


def actors(kind: str) -> Iterator[psutil.Process]:
    """Those among this process's own descendants."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(f"ray::{kind}"):
                yield process


def start_collection(job: Path, cascade: Path, out: Path) -> psutil.Popen:
    """`doomcut collect`, with its messages in a log beside `out`."""
    command = [Path(sys.executable).with_name("doomcut"), "collect", job, "--cascade", cascade]
    with out.with_suffix(".log").open("a") as log:
        return psutil.Popen([*command, "--out", out, "--resume"], stdout=log, stderr=log)


def is_collecting(driver: psutil.Popen, out: Path) -> bool:
    if driver.poll():
        raise RuntimeError(f"the collection failed:\n{out.with_suffix('.log').read_text()[-3000:]}")
    return driver.poll() is None


def summary(out: Path) -> dict[str, float]:
    path = out / "summary.json"
    return json.loads(path.read_bytes()) if path.exists() else {"episodes/total": 0}
