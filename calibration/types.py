"""The choices that a calibration offers."""

from typing import Literal, get_args

Method = Literal["expected", "certified", "paper"]
"""`expected`: one threshold that meets the target on average. `certified`: one that meets it with probability
1 - delta. `paper`: the published per-turn search."""

Promise = Literal["new_tasks", "pool"]
"""What recall is promised for: tasks never seen, or fresh episodes from the same pool of tasks."""

Cost = Literal["generated", "total"]
"""The tokens to save: those generated, or those prefilled too."""


def check_settings(
    recall: float = 0.9,
    method: Method = "expected",
    delta: float = 0.05,
    promise: Promise = "new_tasks",
    cost: Cost = "generated",
) -> None:
    if not 0 < recall < 1:
        raise ValueError(f"recall must be between 0 and 1, such as 0.9, not {recall}")
    if not 0 < delta < 1:
        raise ValueError(f"delta must be between 0 and 1, such as 0.05, not {delta}")
    check_choice("method", method, get_args(Method))
    check_choice("promise", promise, get_args(Promise))
    check_choice("cost", cost, get_args(Cost))


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")
