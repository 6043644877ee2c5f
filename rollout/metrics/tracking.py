"""Metrics to W&B and to `metrics.jsonl`, under the same keys. Only the driver logs."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..config import Config
from .meter import Metrics

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

START_SECONDS = 30.0
FINISH_SECONDS = 120.0
"""W&B keeps on disk what it could not send, for `wandb sync`."""


class Tracker:
    def __init__(self, folder: Path, config: Config) -> None:
        self._lines, self._warned = folder / "metrics.jsonl", False
        if self._lines.exists():  # a killed run or a full disk may have left half a line
            with self._lines.open("rb") as file:
                os.truncate(self._lines, sum(len(line) for line in file if line.endswith(b"\n")))
        self._run = None if config.wandb.mode == "disabled" else _start_wandb(folder, config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._send(lambda run: run.finish(exit_code=int(kind is not None)))

    @property
    def location(self) -> str | None:
        """Where to see the W&B run."""
        if not self._run or self._run.disabled:
            return None
        if self._run.offline:
            return f"offline; to upload it, run `wandb sync {Path(self._run.dir).parent}`"
        return self._run.url

    def log(self, metrics: Metrics) -> None:
        with self._lines.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
        self._send(lambda run: run.log(metrics))

    def log_report(self, page: Path, plots: dict[str, Path]) -> None:
        def upload(run: "Run") -> None:
            import wandb

            run.summary.update({f"plots/{name}": wandb.Image(str(path)) for name, path in plots.items()})
            run.log_artifact(str(page), name="report", type="report")

        self._send(upload)

    def log_cascade(self, path: Path) -> None:
        self._send(lambda run: run.log_artifact(str(path), name="cascade", type="cascade"))

    def _send(self, call: Callable[["Run"], object]) -> None:
        """Make a call to the W&B run, if there is one, and survive its failure."""
        try:
            if self._run:
                call(self._run)
        except Exception as error:
            if not self._warned:
                log.warning("W&B has failed; every point is still in %s: %r", self._lines, error)
            self._warned = True


def _start_wandb(folder: Path, config: Config) -> "Run":
    """Online only with a login at hand, so that nothing ever prompts."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or even an offline run would call out
    import wandb

    settings, defaults = config.wandb, wandb.setup().settings

    def start(mode: Any) -> "Run":
        return wandb.init(
            mode=mode,
            dir=folder,
            project=settings.project or defaults.project or "doomcut",
            entity=settings.entity,
            name=settings.name or defaults.run_name or folder.resolve().name,
            config=config.model_dump(mode="json"),
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, console="off", init_timeout=START_SECONDS, finish_timeout=FINISH_SECONDS
            ),
        )

    if defaults.mode not in ("online", "shared"):
        return start(defaults.mode)
    try:
        if settings.mode == "auto" and wandb.login(prompt=False, verify=False):
            return start(defaults.mode)
    except wandb.Error as error:
        log.warning("W&B is not available, so this run is logged offline: %s", error)
    return start("offline")
