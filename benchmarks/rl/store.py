"""Runs in processes of their own. A result is reused only for the same code, policy, settings and machine."""

import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Self

import torch
from pydantic import BaseModel

from doomcut.calibration.files import write_json
from doomcut.envs.cache import digest
from doomcut.rollout.config.policy import locate
from doomcut.scripts.console import messages

from .run import Result, Run, train


class Stored(BaseModel):
    run: Run
    result: Result


def code_digest() -> str:
    """Of all that a run executes. The tuning and the plots may change without it."""
    modules = (import_module(f"doomcut.{name}") for name in ("calibration", "envs", "probes", "rollout"))
    folders = [Path(str(module.__file__)).parent for module in modules]
    files = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    files += [Path(__file__).with_name(f"{name}.py") for name in ("job", "learner", "run")]
    return digest([[path.read_text() for path in files], version("torch"), version("transformers")])


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{platform.node()}, {platform.machine()}, {device}"


class Store:
    """Threads may share one. So many `processes` run at a time, each with one thread of torch."""

    def __init__(self, folder: Path, processes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.processes = processes
        self._context = [code_digest(), machine(), processes]
        self._pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def path(self, run: Run) -> Path:
        config = run.config().model_dump(mode="json", exclude={"model": {"name"}})
        files = locate(run.policy, "the policy")[1], run.ppo and Path(run.ppo).read_text()
        named_by_content = {"policy", "ppo", "source", "settings"}
        key = digest([*self._context, *files, config, run.model_dump(exclude=named_by_content)])
        return self.folder / f"{key}.json"

    def result(self, name: str, run: Run) -> Result:
        if not (path := self.path(run)).exists():
            stored = Stored(run=run, result=self._pool.submit(train, run).result())
            write_json(path, stored.model_dump(mode="json"))
        result = Stored.model_validate_json(path.read_bytes()).result
        rewards = " ".join(f"{point.reward:.3f}" for point in result.points)
        messages.print(f"{name}, seed {run.seed}, {run.tuned()}: {rewards}", soft_wrap=True)
        return result
