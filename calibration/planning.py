"""Works out how many tasks a recall target needs, before any is collected."""

import math
from dataclasses import dataclass

import numpy as np

from .methods import expected
from .methods.certified import least, passes
from .types import Method, check_settings


@dataclass(frozen=True)
class Need:
    """Tasks that set the threshold. `certified` needs as many again to fit on."""

    to_abort: int
    """With fewer, little or nothing is aborted."""
    to_use_most: int
    """With these, the cascade may lose three quarters of the successes that the target allows."""


def tasks_needed(
    recall: float, success_rate: float, rollouts: int = 1, method: Method = "expected", delta: float = 0.05
) -> Need:
    """Say how many tasks must set the threshold, as `doomcut plan` does. `certified` fits on as many more.

    The result's `to_abort` is the fewest that can show the recall. With its `to_use_most`, the cascade
    may lose three quarters of the successes that the target allows. Both assume the worst case, in which a
    task's `rollouts` all end alike. Under the promise `pool`, leave `rollouts` at 1 and read tasks as
    episodes.
    """
    check_settings(recall, method, delta)
    if method == "paper":
        raise ValueError("`paper` makes no promise to plan for; to certify its recall, plan with `certified`")
    if not 0 < success_rate <= 1:
        raise ValueError(f"the success rate must be above 0 and at most 1, such as 0.3, not {success_rate}")
    if rollouts < 1:
        raise ValueError(f"rollouts must be at least 1, not {rollouts}")

    def tasks(used: float) -> int:
        """Count the tasks with which a cascade may use this share of the losses that the target allows."""

        def certifies(solved: int) -> bool:
            lost = np.arange(solved) < math.ceil(used * (1 - recall) * solved)
            return passes(np.full(solved, rollouts), lost * rollouts, recall, rollouts, delta)

        if method == "expected":
            solved = math.ceil(expected.successes_required(recall, 1) / (1 - used))
        else:
            solved = least(certifies)
        return math.ceil(round(solved / success_rate, 6))

    return Need(to_abort=tasks(used=0), to_use_most=tasks(used=0.75))
