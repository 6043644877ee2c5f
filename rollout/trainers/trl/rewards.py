"""TRL's reward functions when some episodes have no reward: what they are shown, and what is logged."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import is_async_callable

from ...gating import Gate
from ...gating.accounts import Accounts
from ...gating.named_rewards import SuccessRule
from ...gating.outcome import Outcome, pool_rewards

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


def success_rule(success: Any, trainer: Any, gate: Gate, threshold_given: bool | None = None) -> SuccessRule:
    """Check the trainer's argument `success`, in which a reward function may stand for its name."""
    known = trainer.reward_func_names
    names = []
    for each in [] if success is None else _as_list(success):
        name = known[trainer.reward_funcs.index(each)] if each in trainer.reward_funcs else each
        if known.count(name) != 1:
            raise ValueError(f"success must name just one of the reward functions {known}, not {name!r:.60}")
        names.append(name)
    return SuccessRule.of(names, gate, threshold_given=threshold_given)


def judge_successes(rule: SuccessRule, rewards: np.ndarray, trainer: Any) -> list[bool | None]:
    """Return whether each row of `rewards`, `[episodes, functions]`, succeeded. None means no reward."""
    names = trainer.reward_func_names
    weighted = trainer.reward_weights.numpy() != 0
    successes: list[bool | None] = []
    for row, total in zip(rewards, total_rewards(rewards, trainer.reward_weights), strict=True):
        if not math.isfinite(total):
            successes.append(None)
            continue
        # In a job with several kinds of task, a function gives None to those that are not its own.
        summed = [names[column] for column in np.flatnonzero(weighted & ~np.isnan(row))]
        successes.append(rule.judge(total, dict(zip(names, row.tolist(), strict=True)), summed))
    return successes


def estimate_reward_figures(
    rewards: np.ndarray, outcomes: Sequence[Outcome], *, names: Sequence[str], group_size: int
) -> dict[str, float]:
    """Estimate what TRL would log of `rewards`, `[episodes, functions]`, without the gate."""
    if not any(outcome.aborted or outcome.group_weight != 1 for outcome in outcomes):
        return {}
    figures = {"reward": _mean_reward(outcomes), "reward_std": _reward_std(outcomes)}
    if math.isnan(figures["reward"]):
        # The batch has no audit. A training curve still needs a point, so the gate's forecasts stand in.
        figures["reward"] = float(np.nanmean(pool_rewards(outcomes)))

    scored_groups: Any = np.isfinite(rewards).reshape(-1, group_size, len(names)).any(axis=1)
    for column, name in enumerate(names):
        counted = []
        for row, outcome in enumerate(outcomes):
            scored = scored_groups[row // group_size]
            if np.isfinite(rewards[row, column]):
                counted.append(replace(outcome, reward=float(rewards[row, column])))
            elif outcome.aborted and (scored[column] or not scored.any()):
                # A function that gives None to the rest of a group is not meant for its aborts either.
                counted.append(outcome)
        figures[f"rewards/{name}/mean"] = _mean_reward(counted)
        figures[f"rewards/{name}/std"] = _reward_std(counted)
    return figures


def _mean_reward(outcomes: Sequence[Outcome]) -> float:
    accounts = Accounts()
    for outcome in outcomes:
        accounts.add(outcome, tokens=[0] * outcome.turns)
    mean = accounts.mean_reward()
    return math.nan if mean is None else mean


def _reward_std(outcomes: Sequence[Outcome]) -> float:
    finished = [outcome for outcome in outcomes if outcome.reward is not None]
    if len(finished) < 2:
        return math.nan
    rewards = np.array([outcome.reward for outcome in finished])
    weights = [outcome.weight * outcome.group_weight for outcome in finished]
    return math.sqrt(np.cov(rewards, aweights=weights))


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
