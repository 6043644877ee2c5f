"""Communication between the trainer's processes. Rank 0 owns the gate and the collector."""

from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

T = TypeVar("T")


class Ranks:
    def __init__(self, accelerator: Accelerator) -> None:
        self.count = accelerator.num_processes
        self.index = accelerator.process_index
        self.is_main = accelerator.is_main_process

    def gather(self, own: list[T]) -> list[T]:
        """Return the lists of all ranks, joined in the order of the ranks."""
        return gather_object(own)

    def any(self, own: bool) -> bool:
        """Return whether `own` is true on any rank."""
        return any(self.gather([own]))

    def own_rows(self, total: int) -> slice:
        """Return this rank's place in a gathered list of `total` rows."""
        each = total // self.count
        return slice(self.index * each, (self.index + 1) * each)

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result on every rank."""
        if self.count == 1:
            return function()
        group = self._patient_group
        result_and_error: list[Any] = [None, None]
        if self.is_main:
            try:
                result_and_error[0] = function()
            except Exception as error:
                # The other ranks must hear of it, or they would wait for ever.
                torch.distributed.broadcast_object_list([None, str(error)], src=0, group=group)
                raise
        torch.distributed.broadcast_object_list(result_and_error, src=0, group=group)
        result, message = result_and_error
        if message is not None:
            raise RuntimeError(f"doomcut failed on rank 0: {message}")
        return result

    @cached_property
    def _patient_group(self) -> Any:
        # In the trainer's own group, one episode that outlasts `ddp_timeout` would end the job. A long wait
        # is safe: rank 0's work has time limits of its own, and if it dies, the connection closes at once.
        return torch.distributed.new_group(backend="gloo", timeout=timedelta(days=30))
