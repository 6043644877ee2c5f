"""One process's gate, with its saved copy and its metrics."""

import atexit
import itertools
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock, Timeout

from ...gating import Session, files
from ...gating.adapting import as_gate
from ...metrics.tracking import Tracker
from ...types import last_line
from ..episode import checked
from .options import ONE_NUMBER, Options

log = logging.getLogger(__name__)


class Keeper:
    """Refits and W&B have threads of their own, so that they hold up no rollout."""

    def __init__(self, options: Options) -> None:
        self._options, self._closing = options, threading.Event()
        self.folder, self._lock = _claim(options.folder) if options.folder else (None, None)
        path = self.folder if self.folder and (self.folder / files.STATE).exists() else options.path
        self.gate = as_gate({**options.gate, **ONE_NUMBER, "path": path}, ThreadPoolExecutor(1).submit)
        checked(self.gate)
        self._tracking: threading.Thread | None = None
        self._due = time.monotonic() + options.save_seconds

    def start(self, task: str) -> Session:
        """A process that only evaluates never comes here, and so starts no W&B run."""
        if self.folder and not self._tracking:
            logged = self.gate.metrics()["episodes/total"]
            self._tracking = threading.Thread(target=self._track, args=(self.folder, logged), daemon=True)
            self._tracking.start()
            atexit.register(self.close)
        # A save ends the gate's batch, and nothing is aborted until the next session opens another.
        if time.monotonic() >= self._due:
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
            log.warning("The gate goes on, but cannot be saved in %s: %s", self.folder, last_line(error))
        self._due = time.monotonic() + self._options.save_seconds

    def _track(self, folder: Path, logged: object) -> None:
        with Tracker(folder, self._options) as tracker:
            # Again, since exit handlers run last to first, and W&B's own would end its run too early.
            atexit.register(self.close)
            last = False
            while not last:
                last, metrics = self._closing.wait(self._options.wandb.interval), self.gate.metrics()
                if metrics["episodes/total"] != logged:
                    logged = metrics["episodes/total"]
                    try:  # the payoff's variances are those of an advantage for each turn
                        tracker.log(
                            {key: each for key, each in metrics.items() if not key.startswith("payoff/")}
                        )
                    except OSError as error:
                        log.warning(
                            "The gate's metrics cannot be written in %s: %s", folder, last_line(error)
                        )


def _claim(folder: Path) -> tuple[Path, FileLock]:
    """The first of `worker-0`, `worker-1`, ... that no living process holds."""
    numbers = itertools.count()
    while True:
        (own := folder.resolve() / f"worker-{next(numbers)}").mkdir(parents=True, exist_ok=True)
        try:
            (lock := FileLock(own / "lock", thread_local=False)).acquire(blocking=False)
        except Timeout:
            continue
        return own, lock
