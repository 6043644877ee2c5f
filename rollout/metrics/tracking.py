"""Logs metrics to `metrics.jsonl` and to Weights & Biases."""

import json
import logging
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from pydantic import ValidationError

from ...calibration.files import write_atomically
from ...envs.masking import mask_secrets, mask_settings
from ..config import WandbConfig
from ..gating.types import Metrics
from ..types import last_line
from .journal import Journal

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
START_SECONDS = 30.0
FINISH_SECONDS = 120.0
"""W&B keeps on disk what it could not send, for `wandb sync`."""
RUN_ID = "wandb/run-id"
"""In the run's folder. Whoever logs there again continues the same W&B run."""


class Tracked(Protocol):
    """A job's settings, all of which W&B is shown."""

    @property
    def wandb(self) -> WandbConfig: ...
    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


class Tracker:
    """Logs every point to the file, and to W&B if it can. No setting or failure of W&B ends a job."""

    def __init__(self, folder: Path, config: Tracked) -> None:
        self._lines = folder / METRICS
        self._warned = False
        self._journal = Journal(self._lines)
        self.run: Run | None = None
        if config.wandb.mode != "disabled":
            self.run = self._start(folder, config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._send(lambda run: run.finish(exit_code=int(kind is not None)))

    @property
    def location(self) -> str | None:
        """Where to see the W&B run."""
        if not self.run or self.run.disabled:
            return None
        if self.run.offline:
            return f"offline; to upload it, run `wandb sync {Path(self.run.dir).parent}`"
        return self.run.url

    def log(self, metrics: Metrics) -> None:
        line = json.dumps(metrics, allow_nan=False).encode() + b"\n"
        self._send(lambda run: run.log(metrics))
        self._journal.append(line)

    def log_report(self, page: Path, plots: dict[str, Path]) -> None:
        def upload(run: "Run") -> None:
            import wandb

            run.summary.update({f"plots/{name}": wandb.Image(str(path)) for name, path in plots.items()})
            run.log_artifact(str(page), name="report", type="report")

        self._send(upload)

    def log_cascade(self, path: Path) -> None:
        self._send(lambda run: run.log_artifact(str(path), name="cascade", type="cascade"))

    def _start(self, folder: Path, config: Tracked) -> Any:
        return start_wandb(folder, config)

    def _send(self, call: Callable[["Run"], object]) -> None:
        """Make a call to the W&B run, if there is one, and survive its failure."""
        try:
            if self.run:
                call(self.run)
        except Exception as error:
            if not self._warned:
                log.warning("W&B has failed; every point is still in %s: %r", self._lines, error)
            self._warned = True


def start_wandb(folder: Path, config: Tracked) -> "Run | None":
    """Start or resume the folder's run, or else say why that failed and return None."""
    try:
        return _init(folder, config)
    except Exception as error:  # most often a bad value in one of its environment variables
        log.warning("W&B cannot start, so the metrics go to %s alone: %s", folder / METRICS, _cause(error))
        return None


def _init(folder: Path, config: Tracked) -> "Run":
    """The run is online only with a login at hand, so nothing ever prompts."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or even an offline run would call out
    if os.environ.get("WANDB_PROJECT"):  # W&B checks it even where a setting replaces it
        os.environ["WANDB_PROJECT"] = _project(os.environ["WANDB_PROJECT"])
    import wandb

    settings = config.wandb
    defaults = wandb.setup().settings
    project = _project(settings.project or defaults.project or "doomcut")
    stored = folder / RUN_ID
    earlier = stored.read_text().strip() if stored.exists() else None
    run_id = defaults.run_id or earlier or secrets.token_hex(6)

    def start(mode: Any, run_id: str = run_id) -> "Run":
        if not earlier or run_id == defaults.run_id:
            stored.parent.mkdir(exist_ok=True)
            write_atomically(stored, run_id.encode())
        run = wandb.init(
            mode=mode,
            dir=folder,
            id=run_id,
            resume="allow" if earlier else None,
            project=project,
            entity=settings.entity,
            name=settings.name or defaults.run_name or folder.resolve().name,
            config=mask_settings(config.model_dump(mode="json")),
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, console="off", init_timeout=START_SECONDS, finish_timeout=FINISH_SECONDS
            ),
        )
        # Otherwise a tool or reward of the user's that calls `wandb.init()` would be handed this run.
        wandb.setup().remove_active_run(run)
        return run

    if defaults.mode not in ("online", "shared"):
        return start(defaults.mode)
    try:
        if settings.mode == "auto" and wandb.login(prompt=False, verify=False):
            return start(defaults.mode)
    except wandb.Error as error:
        log.warning("W&B is not available, so this run is logged offline: %s", error)
        # W&B's service holds on to the id that failed, and ending it would end the program's other runs.
        return start("offline", secrets.token_hex(6))
    return start("offline")


def _project(name: str) -> str:
    allowed = re.sub(r"[/\\#?%:]", "-", name)[:128]
    if allowed != name:
        log.warning("W&B allows no project named %r, so this run is logged in %r", name, allowed)
    return allowed


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):  # its own text quotes the value, which may be a secret
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return mask_secrets(last_line(error))
