"""Setting up a process that is doomcut's own. This imports nothing heavy, so it can come first."""

import atexit
import gc
import os
import re
import sys

_LAUNCHER = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|(MASTER|TORCHELASTIC|ACCELERATE|FSDP)_.*")
"""What torchrun and accelerate set. With these, an engine would try to join the trainer's process group."""


def collect_garbage_seldom() -> None:
    """Call before heavy imports, and again once all is loaded.

    By default every full pass walks all of torch and transformers, and the young passes walk each open
    episode's tokens again and again. Episodes make few cycles, so reference counts free nearly all of them.
    """
    gc.freeze()
    gc.set_threshold(200_000)
    # The last pass takes a third of a short command, but triton would list frozen objects as leaks.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())


def become_worker(devices: tuple[str, ...]) -> None:
    collect_garbage_seldom()
    for name in filter(_LAUNCHER.fullmatch, list(os.environ)):
        del os.environ[name]
    if devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
