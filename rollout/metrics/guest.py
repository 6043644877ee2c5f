"""Holds a W&B run in a process of its own, for when doomcut is a guest in someone else's program.

W&B keeps one state for a whole process. It reads its environment variables only once, hands an open run to
whoever calls `wandb.init()` next, and `wandb.teardown()` ends every run. The host must meet none of that.
"""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from ..config import WandbConfig
from ..gating.types import Metrics
from .tracking import FINISH_SECONDS, START_SECONDS, Tracked, Tracker, start_wandb

log = logging.getLogger(__name__)

_OF_THE_HOSTS_RUN = (
    "WANDB_SERVICE",
    "WANDB_RUN_ID",
    "WANDB_NAME",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_LAUNCH",
)
"""With these variables, our run would take the place of the host's, or depend on it."""


class GuestTracker(Tracker):
    """A `Tracker` that never imports W&B. It logs points, and no files."""

    def _start(self, folder: Path, config: Tracked) -> "_RemoteRun | None":
        try:
            return _RemoteRun(folder, config)
        except OSError as error:
            log.warning("W&B cannot start, so the metrics go to %s alone: %s", self._lines, error)
            return None


class _Settings(BaseModel, extra="allow"):
    wandb: WandbConfig


class _RemoteRun:
    """Sends a line of JSON with the settings, then one for each point, and an empty line at the end."""

    def __init__(self, folder: Path, config: Tracked) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name not in _OF_THE_HOSTS_RUN},
            start_new_session=True,  # Ctrl-C is for the host, which then sends its last point
        )
        self._send(json.dumps(config.model_dump(mode="json")))

    def log(self, metrics: Metrics) -> None:
        self._send(json.dumps(metrics))

    def finish(self, exit_code: int) -> None:
        # Closing the pipe would not be enough, since a fork of the host may hold it open.
        try:
            self._process.communicate(b"\n", timeout=START_SECONDS + FINISH_SECONDS)
        finally:
            self._process.kill()

    def _send(self, line: str) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(line.encode() + b"\n")
        self._process.stdin.flush()


def _serve(folder: Path) -> None:
    run = start_wandb(folder, _Settings.model_validate_json(sys.stdin.readline()))
    for line in sys.stdin:  # which also ends if the host is killed
        if not line.strip():
            break
        if run:
            run.log(json.loads(line))
    if run:
        run.finish()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
