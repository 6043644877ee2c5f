"""TRL's reward functions when some episodes have no outcome: whom they score, and what is logged."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import is_async_callable

_WHOLE_BATCH = ("trainer_state", "log_metric", "log_extra")
"""A reward function's other arguments have an entry for each episode."""


def finished_only(function: Any, finished: Sequence[bool], name: str) -> Any:
    """It is shown the `finished` episodes alone. The others get 0, since TRL warns of a row of None.

    A reward model still reads every row: if it is sharded, all ranks must call it alike.
    """
    if isinstance(function, torch.nn.Module) or all(finished):
        return function
    rows = [row for row, done in enumerate(finished) if done]

    def widened(values: Sequence[Any], filler: Any) -> list[Any]:
        if len(values) != len(rows):
            raise ValueError(
                f"the reward function {name} gave {len(values)} values for {len(rows)} completions; "
                "it is not shown those that were aborted"
            )
        by_row = dict(zip(rows, values, strict=True))
        return [by_row.get(row, filler) for row in range(len(finished))]

    def narrowed(given: dict[str, Any]) -> dict[str, Any]:
        kept = {
            key: each if key in _WHOLE_BATCH else [each[row] for row in rows] for key, each in given.items()
        }
        return kept | {"log_extra": lambda column, values: given["log_extra"](column, widened(values, None))}

    def call(**given: Any) -> list[Any]:
        return widened(list(function(**narrowed(given))) if rows else [], 0.0)

    async def acall(**given: Any) -> list[Any]:
        return widened(list(await function(**narrowed(given))) if rows else [], 0.0)

    wrapper: Callable[..., Any] = acall if is_async_callable(function) else call
    return wrapper


def total_rewards(by_function: np.ndarray, weights: torch.Tensor) -> np.ndarray:
    """As TRL adds up `[episodes, functions]`: NaN where no function gave a number.

    TRL keeps rewards in float32, where 0.7 is a little under 0.7. Rounding keeps that a success at 0.7.
    """
    totals = np.nansum(by_function * weights.double().numpy(), axis=1)
    return np.where(np.isnan(by_function).all(axis=1), np.nan, [float(f"{each:.6g}") for each in totals])


class RewardLog:
    """TRL averages over the episodes that finished, and those are the better ones."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._usual = np.zeros(len(names))
        """What each function gave to the flagged episodes that finished, in earlier batches."""

    def correct(
        self,
        metrics: dict[str, list[float]],
        by_function: np.ndarray,
        totals: np.ndarray,
        corrected: np.ndarray,
        weights: np.ndarray,
        flagged: np.ndarray,
        group_size: int,
    ) -> None:
        """Put estimates for a batch without aborts in place of TRL's latest figures.

        `by_function` is `[episodes, functions]`, and the others are `[episodes]`. `corrected` is NaN after an
        error, and `weights` says how many episodes each stands for.
        """
        usable, known = ~np.isnan(corrected), ~np.isnan(by_function) & (weights > 0)[:, None]
        if not usable.any():
            return
        aborted, usual = usable & (weights == 0), self._usual
        # A function that gives None to the rest of a group is not meant for its aborted episodes either.
        groups: Any = known.reshape(-1, group_size, len(usual)).any(axis=1)
        meant = (groups | ~groups.any(axis=1, keepdims=True)).repeat(group_size, axis=0)
        counted = known | (meant & aborted[:, None])
        estimates = usual + weights[:, None] * np.where(known, by_function - usual, 0)
        figures = {"reward": corrected[usable].mean(), "reward_std": _spread(totals, weights)}
        for column, name in enumerate(self._names):
            if (rows := counted[:, column]).any():
                figures[f"rewards/{name}/mean"] = estimates[rows, column].mean()
                figures[f"rewards/{name}/std"] = _spread(by_function[:, column], weights)
            if (rows := known[:, column] & flagged).any():
                usual[column] = by_function[rows, column].mean()
        if (weights[usable] != 1).any():
            for key, value in figures.items():
                metrics[key][-1] = float(value)


def _spread(values: np.ndarray, weights: np.ndarray) -> float:
    rows = ~np.isnan(values) & (weights > 0)
    return float(np.cov(values[rows], aweights=weights[rows])) ** 0.5 if rows.sum() > 1 else np.nan
