"""Fits an online gate's forecaster on its latest episodes.

Aborted episodes have no outcome to learn from, so each audit is weighted to stand for those like it.
"""

import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...calibration import ScoreTable
from ...probes.history import Past
from .collecting import LARGEST_WEIGHT, Stakes, fit_rule, rule_inputs
from .dataset import Dataset, dataset_of
from .examples import Example
from .fitting import FittedScorer, fit_scorer
from .policy import Forecaster, gradual_chance, group_discount
from .settings import Settings
from .window import LEAST_OF_EACH_OUTCOME, Window

WITHIN_GROUPS = 0.7
"""The value of `Forecaster.within_groups` that is assumed until the window holds groups."""
TOLERANCE = 1.05
"""Of the thresholds whose variance times cost is within this factor of the least, the lowest is taken. That
gives up a little of the estimated gain for fewer tokens, which is what shortens a step."""
ENOUGH_PASSED_OVER = 0.1
"""Passing over groups saves tokens at less cost, so the tolerance fades as their share rises to this."""


class Refit(NamedTuple):
    forecaster: Forecaster
    success_priorities: list[tuple[float, float]]
    """For each success, its highest out-of-fold priority and how many episodes it stands for."""
    compared_layers: bool
    """Whether it tried probes on several layers, on a full window."""
    rejected_probes: bool = False
    """Whether it tried any probe on a full window, and found that none adds to the text."""


def refit(window: Window, settings: Settings) -> Refit:
    # A stored window may hold episodes whose text was not read, for a scorer that did not need it.
    examples = [each for each in window if not each.checkpoints or each.checkpoints[0].text]
    data = dataset_of(examples)
    if settings.aim == "collection":
        forecaster = _fit_for_collection(examples, data, settings)
        success_priorities = []
    else:
        forecaster, success_priorities = _fit_for_training(data, settings)
    layers_tried = len(data.rows.activations) if window.is_full else 0
    return Refit(
        forecaster,
        success_priorities,
        compared_layers=layers_tried > 1,
        rejected_probes=layers_tried > 0 and forecaster.layer is None,
    )


def _fit_scorer(data: Dataset, settings: Settings, *, simple_rules: bool) -> FittedScorer:
    fitted = fit_scorer(
        data,
        np.ones(len(data.table), bool),
        same_tasks=True,
        cost=settings.cost,
        seed=settings.seed,
        simple_rules=simple_rules,
    )
    if fitted.table.priorities is None:
        raise ValueError("no turn of the latest episodes has all the signals that most of them have")
    return fitted


def _fit_for_collection(examples: list[Example], data: Dataset, settings: Settings) -> Forecaster:
    """Here an aborted episode counts as a failure, and an audited success makes up for the lost ones."""
    success = data.table.success
    weights = np.where(success, np.minimum(data.weights, LARGEST_WEIGHT), 1.0)
    finished = data.weights > 0
    failure_rewards = data.rewards[finished & ~success]
    rewards = np.where(finished, data.rewards, failure_rewards.mean() if failure_rewards.size else 0.0)
    data = replace(data, weights=weights, rewards=rewards)
    fitted = _fit_scorer(data, settings, simple_rules=False)
    assert fitted.table.priorities is not None
    past = np.array([example.past or Past() for example in examples])
    inputs = rule_inputs(
        data.rows.signals | data.rows.text.features,
        past[data.rows.episode].T,
        failure=fitted.table.scores[data.cells],
        priority=fitted.table.priorities[data.cells],
    )
    turn_weights = np.zeros(data.table.tokens.shape)
    for row, example in zip(turn_weights, examples, strict=True):
        row[: example.outcome.turns] = example.outcome.audit_turn_weights
    costs = data.table.costs(settings.cost)
    stakes = Stakes.of(data.cells, costs=costs, weights=turn_weights, success=success, finished=finished)
    return Forecaster(
        scorer=fitted.scorer,
        characters=data.characters,
        plain=data.plain,
        failure_reward=data.reward_moments(success=False)[0],
        success_reward=data.reward_moments(success=True)[0],
        collection_rule=fit_rule(inputs, stakes),
    )


def _fit_for_training(data: Dataset, settings: Settings) -> tuple[Forecaster, list[tuple[float, float]]]:
    gradual = settings.stopping == "gradual"
    # Gradual stopping needs a forecast, and simple rules are tuned on whole successes.
    fitted = _fit_scorer(data, settings, simple_rules=not gradual and not data.has_partial_credit)
    table = fitted.table
    assert table.priorities is not None
    rarer_outcomes = min(data.credits.sum(), (1 - data.credits).sum())
    forecaster = Forecaster(
        scorer=fitted.scorer,
        characters=data.characters,
        plain=data.plain,
        success_rate=float(np.clip(np.average(data.credits, weights=data.weights), 0.01, 0.99)),
        best_threshold=0.0 if gradual else None,  # it is set below, from the priorities that this brings
        has_both_outcomes=bool(np.ptp(data.credits) > 0),
    )
    if data.has_partial_credit:
        forecaster, variances = _with_partial_credit(forecaster, data, fitted, settings.seed)
    else:
        forecaster = _with_two_outcomes(forecaster, data)
        variances = forecaster.variance(table.scores)

    # A small `within_groups` pulls each baseline to its group's mean. So the advantages begin as plain
    # RLOO's, and rest on the forecasts only as those come to rest on enough of both outcomes.
    trust = min(1, float(rarer_outcomes) / LEAST_OF_EACH_OUTCOME) ** 2
    within_groups = max(1e-4, trust * _within_groups(data, forecaster))
    forecaster = forecaster.model_copy(update={"within_groups": within_groups})

    priorities = table.priorities + forecaster.priority_shift(table.scores, variances)
    if gradual:
        priorities -= group_discount(data.group_weights)[:, None]
        best = _best_threshold(forecaster, replace(table, priorities=priorities), variances, data, settings)
        forecaster = forecaster.model_copy(update={"best_threshold": best})
    # As in a live gate, the episode that completes a whole success stands for that success.
    earned = np.diff(np.floor(data.credits.cumsum()), prepend=0) > 0
    highest = replace(table, success=earned).highest_by_success(priorities).tolist()
    return forecaster, list(zip(highest, data.weights[earned].tolist(), strict=True))


def _with_two_outcomes(forecaster: Forecaster, data: Dataset) -> Forecaster:
    failure_reward, failure_variance = data.reward_moments(success=False)
    success_reward, success_variance = data.reward_moments(success=True)
    fields = {
        "failure_reward": failure_reward,
        "success_reward": success_reward,
        "failure_variance": failure_variance,
        "success_variance": success_variance,
    }
    return forecaster.model_copy(update=fields)


def _with_partial_credit(
    forecaster: Forecaster, data: Dataset, fitted: FittedScorer, seed: int
) -> tuple[Forecaster, np.ndarray]:
    """Return the forecaster with its models of the reward, and the `[episodes, turns]` variances."""
    from .partial_credit import fit_variance, reward_line  # applying a gate does not need the fitter

    failure_reward, success_reward = reward_line(data)
    fields = {"failure_reward": failure_reward, "success_reward": success_reward}
    forecaster = forecaster.model_copy(update=fields)
    forecasts = forecaster.reward(fitted.table.scores)
    log_variance, variances = fit_variance(data, fitted, forecasts=forecasts, seed=seed)
    first_rewards, first_variances = _start_forecasts(data, forecaster)
    dispersion = data.weights @ (data.rewards - first_rewards) ** 2 / (data.weights @ first_variances)
    fields = {"log_variance": log_variance, "dispersion": float(dispersion)}
    return forecaster.model_copy(update=fields), variances


def _start_forecasts(data: Dataset, forecaster: Forecaster) -> np.ndarray:
    """Return `[2, episodes]`: the mean and the variance that are forecast before the first turn."""
    pasts = [Past()] * len(data.rewards) if data.past is None else map(Past._make, data.past.tolist())
    return np.transpose([forecaster.start_forecast(past) for past in pasts])


def _within_groups(data: Dataset, forecaster: Forecaster) -> float:
    """Return half the mean squared gap between two episodes of a group, over the first forecast's error."""
    first_rewards, _ = _start_forecasts(data, forecaster)
    errors = data.rewards - first_rewards
    weights = data.weights
    group_weights = np.bincount(data.groups, weights)
    group_errors = np.bincount(data.groups, weights * errors)
    group_squares = np.bincount(data.groups, weights * errors**2)
    pairs = group_weights @ group_weights - weights @ weights
    half_squared_gaps = group_weights @ group_squares - group_errors @ group_errors
    mean_square = group_squares.sum() / group_weights.sum() + 1e-12
    # The assumed value counts as one more pair.
    return min(1.0, float((half_squared_gaps / mean_square + WITHIN_GROUPS) / (pairs + 1)))


def _best_threshold(
    forecaster: Forecaster, table: ScoreTable, variances: np.ndarray, data: Dataset, settings: Settings
) -> float:
    def before_each_turn(after_each_turn: np.ndarray) -> np.ndarray:
        return np.pad(after_each_turn[:, :-1], ((0, 0), (1, 0)), constant_values=np.nan)

    assert forecaster.success_rate is not None and table.priorities is not None
    # A turn that has no score, as the window does not keep every turn, goes by the last score before it.
    turns = np.arange(table.scores.shape[1])
    last_scored = np.maximum.accumulate(np.where(np.isnan(table.scores), 0, turns), axis=1)
    scores = np.take_along_axis(table.scores, last_scored, axis=1)
    failure = np.nan_to_num(before_each_turn(scores), nan=1 - forecaster.success_rate)
    variances = before_each_turn(np.take_along_axis(variances, last_scored, axis=1))
    variances = np.where(np.isnan(variances), forecaster.variance(failure), variances)
    weights = data.weights[:, None]
    group_weights = data.group_weights[:, None]
    noise_weights = weights * group_weights**2
    # Partial credit that a group shares cancels in its baselines, until an abort hides one of its rewards.
    spread = failure * forecaster.failure_variance + (1 - failure) * forecaster.success_variance
    if forecaster.log_variance:
        spread = variances
    shared = (1 - forecaster.within_groups) * spread * noise_weights
    passed_over = 1 - 1 / np.average(data.group_weights, weights=data.weights)
    return best_gradual_threshold(
        priorities=before_each_turn(table.priorities),
        variances=variances * noise_weights * (table.tokens > 0),
        tokens=table.tokens,
        costs=table.costs(settings.cost) * weights,
        floor=np.minimum(1, (settings.audit_probability or 1) * group_weights),
        cancelled=float((shared * table.tokens).sum()),
        tolerance=TOLERANCE ** max(0.0, 1 - float(passed_over) / ENOUGH_PASSED_OVER),
    )


def best_gradual_threshold(
    *,
    priorities: np.ndarray,
    variances: np.ndarray,
    tokens: np.ndarray,
    costs: np.ndarray,
    floor: float | np.ndarray,
    cancelled: float = 0.0,
    tolerance: float = TOLERANCE,
) -> float:
    """Return the threshold with the least variance times cost, if each token adds equal noise.

    All arrays are `[episodes, turns]`, and 0 past an episode's end. `priorities` and the reward's `variances`
    are forecast before the turn, and a priority is NaN where there was no decision. `variances` and `costs`
    include the episode's weight. `cancelled` is the part of the total noise that the baselines remove.
    """
    highest = np.fmax.accumulate(priorities, axis=1)
    seen = highest[(tokens > 0) & np.isfinite(highest)]
    if not seen.size:
        return sys.float_info.max  # JSON has no infinity
    highest = np.nan_to_num(highest, nan=-1e300)
    earlier_tokens = tokens.cumsum(axis=1) - tokens
    thresholds = np.linspace(np.quantile(seen, 0.01), seen.max(), 24)
    products = []
    for threshold in thresholds:
        chances = gradual_chance(highest, threshold, floor)
        # A drop in the chance also adds noise to every earlier turn, whose reward it hides.
        noise = tokens / chances + earlier_tokens * np.diff(1 / chances, axis=1, prepend=1)
        products.append(((noise * variances).sum() - cancelled) * (chances * costs).sum())
    return float(thresholds[np.argmax(np.array(products) <= tolerance * min(products))])
