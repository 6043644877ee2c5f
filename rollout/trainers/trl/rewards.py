"""TRL's reward functions when some episodes have no reward: what they are shown, and what is logged."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import is_async_callable

from ...gating.outcome import Outcome

# TRL warns of an episode that no function scores. One without a reward gets this, and NaN afterwards.
PLACEHOLDER = 0.0


def environment(environment_reward: list[float], **_: Any) -> list[float]:
    """Return the rewards of the collector's environment. TRL logs them under this function's name."""
    return [PLACEHOLDER if math.isnan(reward) else reward for reward in environment_reward]


def add_environment_reward(arguments: dict[str, Any]) -> None:
    """Append `environment` to the reward functions in a trainer's arguments, and to their parallel lists."""
    functions = _as_list(arguments["reward_funcs"] or [])
    arguments["reward_funcs"] = [*functions, environment]
    args = arguments["args"]
    if args.reward_weights is not None and len(args.reward_weights) == len(functions):
        args.reward_weights = [*args.reward_weights, 1.0]
    if arguments.get("reward_processing_classes") is not None:
        tokenizers = _as_list(arguments["reward_processing_classes"])
        if len(tokenizers) == len(functions):
            arguments["reward_processing_classes"] = [*tokenizers, None]


def finished_only(function: Any, finished: Sequence[bool], name: str) -> Any:
    """Wrap a reward function so that it is shown only the episodes that are `finished`."""
    # A reward model still reads every row: if it is sharded, all ranks must call it alike.
    if isinstance(function, torch.nn.Module) or all(finished):
        return function
    rows = [row for row, done in enumerate(finished) if done]

    def to_all_rows(values: Sequence[Any], filler: Any) -> list[Any]:
        if len(values) != len(rows):
            raise ValueError(
                f"the reward function {name} gave {len(values)} values for {len(rows)} completions; "
                "it is not shown those that were aborted"
            )
        by_row = dict(zip(rows, values, strict=True))
        return [by_row.get(row, filler) for row in range(len(finished))]

    def to_finished_rows(
        trainer_state: Any, log_metric: Any, log_extra: Any, **columns: Any
    ) -> dict[str, Any]:
        arguments: dict[str, Any] = {key: [column[row] for row in rows] for key, column in columns.items()}
        arguments["trainer_state"] = trainer_state
        arguments["log_metric"] = log_metric
        arguments["log_extra"] = lambda column, values: log_extra(column, to_all_rows(values, None))
        return arguments

    def call(**arguments: Any) -> list[Any]:
        rewards = function(**to_finished_rows(**arguments)) if rows else []
        return to_all_rows(list(rewards), PLACEHOLDER)

    async def acall(**arguments: Any) -> list[Any]:
        rewards = await function(**to_finished_rows(**arguments)) if rows else []
        return to_all_rows(list(rewards), PLACEHOLDER)

    return acall if is_async_callable(function) else call


def total_rewards(rewards: np.ndarray, weights: torch.Tensor) -> list[float]:
    """Add up `[episodes, functions]` as TRL does. The total is NaN where no function gave a number."""
    totals = np.nansum(rewards * weights.double().numpy(), axis=1)
    totals[np.isnan(rewards).all(axis=1)] = np.nan
    # TRL keeps rewards in float32, where 0.7 is a little under 0.7. Rounding keeps that a success at 0.7.
    return [float(f"{total:.6g}") for total in totals]


class RewardLog:
    """Corrects the rewards in TRL's log, which averages only the finished episodes: the better ones."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        # Each function's mean over the audits of an earlier batch. As a guess at what an aborted episode
        # would have got, it lowers the variance. It adds no bias, since this batch has no part in it.
        self._guesses = np.zeros(len(names))

    def estimate(self, rewards: np.ndarray, outcomes: Sequence[Outcome], group_size: int) -> dict[str, float]:
        """Estimate TRL's figures as they would be without aborts. Return none if TRL's own are right.

        `rewards` is `[episodes, functions]`, with NaN where a function gave no number.
        """
        corrected = np.array([outcome.corrected_reward for outcome in outcomes], dtype=float)
        totals = np.array([outcome.reward for outcome in outcomes], dtype=float)
        weights = np.array([outcome.weight for outcome in outcomes])
        aborted = np.array([outcome.aborted for outcome in outcomes])
        flagged = np.array([outcome.flag_turn is not None for outcome in outcomes])
        usable = ~np.isnan(corrected)  # an error has no corrected reward
        if not usable.any():
            return {}

        scored = ~np.isnan(rewards) & (weights > 0)[:, None]
        # A function that gives None to the rest of a group is not meant for its aborted episodes either.
        # Where a whole group was aborted, every function is taken to be.
        scores_group: Any = scored.reshape(-1, group_size, len(self._names)).any(axis=1)
        scores_group[~scores_group.any(axis=1)] = True
        counted = scored | (aborted[:, None] & scores_group.repeat(group_size, axis=0))
        estimates = self._guesses + weights[:, None] * np.where(scored, rewards - self._guesses, 0)

        figures = {"reward": float(corrected[usable].mean()), "reward_std": _weighted_std(totals, weights)}
        for column, name in enumerate(self._names):
            if counted[:, column].any():
                figures[f"rewards/{name}/mean"] = float(estimates[counted[:, column], column].mean())
                figures[f"rewards/{name}/std"] = _weighted_std(rewards[:, column], weights)
            audits = scored[:, column] & flagged
            if audits.any():
                self._guesses[column] = rewards[audits, column].mean()
        return {} if (weights[usable] == 1).all() else figures


def _weighted_std(values: np.ndarray, weights: np.ndarray) -> float:
    known = ~np.isnan(values) & (weights > 0)
    if known.sum() < 2:
        return math.nan
    return math.sqrt(np.cov(values[known], aweights=weights[known]))


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]
