"""Keeps one process's gate: resumes it, saves it, and logs its metrics."""

import atexit
import itertools
import logging
import threading
import time
from pathlib import Path

from filelock import FileLock, Timeout

from ...gating import Session, files
from ...gating.adapting import as_gate
from ...gating.background import refit_in_background
from ...gating.named_rewards import SuccessRule
from ...metrics.guest import GuestTracker
from ..episode import check_gate
from .options import ONE_NUMBER, Options

log = logging.getLogger(__name__)


class Keeper:
    """A thread logs to W&B, and another process refits, so that no rollout waits for either."""

    def __init__(self, options: Options) -> None:
        self.folder: Path | None = None
        self._options = options
        self._lock: FileLock | None = None
        self._closing = threading.Event()
        self._tracking: threading.Thread | None = None
        self._save_at = time.monotonic() + options.save_seconds
        source = options.path
        if options.folder:
            self.folder, self._lock = _claim_folder(options.folder)
            if (self.folder / files.STATE).exists():
                source = self.folder
        self.gate = as_gate({**options.gate, **ONE_NUMBER, "path": source}, spawn=refit_in_background)
        check_gate(self.gate)
        if self.gate.settings.aim == "collection" and not options.gate_eval:
            raise ValueError(
                "aim='collection' is for collecting data, and not for training. Run verifiers' eval client, "
                "with stop(aim='collection', gate_eval=True)"
            )
        self.success = SuccessRule.of(options.success, self.gate, spelling="stop({}=...)")

    def start(self, task: str) -> Session:
        """Begin an episode. A process that only evaluates never comes here, and so starts no W&B run."""
        if self.folder and not self._tracking:
            episodes = self.gate.accounts.episodes
            self._tracking = threading.Thread(target=self._track, args=(self.folder, episodes), daemon=True)
            self._tracking.start()
            atexit.register(self.close)
        if time.monotonic() >= self._save_at:
            self._save()
        return self.gate.start(task)

    def close(self) -> None:
        if self._tracking and not self._closing.is_set():
            self._save()
            self._closing.set()
            self._tracking.join()
        if self._lock:
            self._lock.release()

    def _save(self) -> None:
        try:
            if self.folder:
                self.gate.save(self.folder)
        except OSError as error:
            log.warning("The gate goes on, but cannot be saved in %s: %s", self.folder, error)
        self._save_at = time.monotonic() + self._options.save_seconds

    def _track(self, folder: Path, logged_episodes: float | None) -> None:
        with GuestTracker(folder, self._options) as tracker:
            closing = False
            while not closing:
                closing = self._closing.wait(self._options.wandb.interval)
                metrics = self.gate.metrics()
                if metrics["episodes/total"] == logged_episodes:
                    continue
                logged_episodes = metrics["episodes/total"]
                try:  # the figures under payoff/ assume an advantage for each turn
                    tracker.log({key: each for key, each in metrics.items() if not key.startswith("payoff/")})
                except OSError as error:
                    log.warning("The gate's metrics cannot be written in %s: %s", folder, error)


def _claim_folder(parent: Path) -> tuple[Path, FileLock]:
    """Lock the first of `worker-0`, `worker-1`, ... that no living process holds."""
    numbers = itertools.count()
    while True:
        folder = parent.resolve() / f"worker-{next(numbers)}"
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return folder, lock
