"""Counts the requests that vLLM drops from a full KV cache, and later computes again."""

import logging
from typing import Any

log = logging.getLogger(__name__)


class Preemptions:
    """A stat logger for vLLM, which otherwise keeps no count."""

    def __init__(self) -> None:
        self.count = 0
        self._next_warning = 1

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        self.count += scheduler_stats.num_preempted_reqs if scheduler_stats else 0
        if self.count >= self._next_warning:
            self._next_warning = 10 * self.count
            log.warning(
                "vLLM's KV cache is full: %d request(s) so far were preempted and computed again. "
                "Lower workers.slots, or raise engine.gpu_memory.",
                self.count,
            )

    def log_engine_initialized(self) -> None: ...

    def log(self) -> None: ...
