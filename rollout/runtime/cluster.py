"""Joining a Ray cluster, or starting a private one that talks to loopback alone.

A bare `ray.init()` listens on the machine's address, and its head asks cloud metadata services about the
machine unless `~/ray_bootstrap_config.yaml` exists. Ray reads some of its settings on import, so no module of
this package imports it at the top.
"""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class _Connection:
    """Shared by the process's collectors; the last one to leave closes it."""

    closing: ExitStack
    private: bool = False
    users: int = 0


_connection = _Connection(ExitStack())


@contextmanager
def connected(address: str | None, cpus: int | None = None) -> Iterator[bool]:
    """Be connected to Ray, and say whether the cluster is private. The caller's own is left running.

    `cpus` is how many a new private cluster offers; by default, the machine's.
    """
    if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        handler = signal.getsignal(signal.SIGTERM)
        _connection.closing.enter_context(_joined(address) if address else _private(cpus))
        # Ray replaces the program's handler, which may be what saves a checkpoint on preemption.
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
        _connection.private = not address
    _connection.users += 1
    try:
        yield _connection.private
    finally:
        _connection.users -= 1
        if not _connection.users:
            _connection.private = False
            _connection.closing.close()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address == "local":
        raise ValueError("ray.address=local would start a cluster open to the network; leave it unset")
    import ray

    ray.init(address=address, logging_level=logging.WARNING)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(cpus: int | None) -> Iterator[None]:
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with environment(settings), tempfile.TemporaryDirectory(prefix="doomcut-") as home, ExitStack() as stack:
        import ray
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader  # pyright: ignore[reportAttributeAccessIssue]

        # In case the program imported Ray, or started a cluster, before the variables above were set.
        ray_constants.ENABLE_RAY_CLUSTER = False
        tokens = AuthenticationTokenLoader.instance()
        tokens.reset_cache()
        stack.callback(tokens.reset_cache)

        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        runtime_env = {"env_vars": {"HOME": str(Path.home())}}
        stack.callback(ray.shutdown)
        with environment({"HOME": home}), _hangups_ignored():
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                runtime_env=runtime_env,
                logging_level=logging.WARNING,
            )
        yield


@contextmanager
def _hangups_ignored() -> Iterator[None]:
    """Ray's processes inherit this. When a terminal closes, they live until the driver has stopped them."""
    on_main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN) if on_main else None
    try:
        yield
    finally:
        if handler is not None:
            signal.signal(signal.SIGHUP, handler)


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
