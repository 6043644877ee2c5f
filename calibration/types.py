"""The choices that a calibration offers."""

from typing import Literal, get_args

Method = Literal["expected", "certified", "paper"]
"""`expected`: one threshold that meets the target on average. `certified`: one that meets it with probability
1 - delta. `paper`: the published per-round search."""

Promise = Literal["new_tasks", "pool"]
"""What recall is promised for: tasks never seen, or fresh episodes from the same pool of tasks."""

Cost = Literal["generated", "total"]
"""The tokens to save: those generated, or those prefilled too."""


def check_settings(
    recall: float,
    method: Method = "expected",
    delta: float = 0.05,
    promise: Promise = "new_tasks",
    cost: Cost = "generated",
) -> None:
    for name, value, example in (("recall", recall, 0.9), ("delta", delta, 0.05)):
        if not 0 < value < 1:
            raise ValueError(f"{name} must be between 0 and 1, such as {example}, not {value}")
    for name, value, kind in (
        ("method", method, Method),
        ("promise", promise, Promise),
        ("cost", cost, Cost),
    ):
        if value not in get_args(kind):
            *others, last = get_args(kind)
            raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
