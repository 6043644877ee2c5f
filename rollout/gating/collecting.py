"""Chooses where to stop episodes so that a job yields the most successes for each token.

At the best such rule, an episode goes on exactly while its chance of success over its tokens to come,
allowing for stopping it later, is above the job's own rate. Forecasting those two and dividing is fragile,
since each depends on the rule. So the rule is fitted directly. It is a linear model of the log-odds of going
on, and its weights maximise the successes for each token that it would have had on the latest episodes.

- The gain counts once for each success seen, against a fixed penalty on the weights. So the rule is soft
  while successes are few, which lets episodes run past its edge, and it sharpens as they come.
- An aborted episode shows how many tokens passed without a success. So the fit learns from every episode,
  and needs audits only to see beyond the point where the gate stops.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, model_validator
from scipy.special import expit, logit

from ...probes.history import Past

PRIOR = {
    "priority": -0.3,
    "failure": -0.3,
    "task_success": 0.3,
    "round": 0.0,
    "generated_tokens": -0.1,
    "reply_tokens": 0.0,
    "refused": 0.0,
    "refusals": -0.3,
    "refusal_share": 0.0,
    "repeats": -0.15,
    "same_answer": 0.0,
}
"""The rule's inputs, each with the weight that it shrinks toward."""
SCORER_OUTPUTS = ("priority", "failure")
PRIOR_INTERCEPT = 2.0
PENALTY = 0.2
INTERCEPT_PENALTY = 0.06
CLIP = 4.0
"""Inputs are clipped at this many standard deviations."""
SHARPNESS = 3.0
"""The fit is soft, to keep it from following noise. In use, its log-odds are multiplied by this."""
LARGEST_WEIGHT = 10.0
"""An audit stands for at most this many episodes in the fit, or else one lucky audit would decide it."""
IMAGINED_SUCCESSES = 0.3
"""The episodes that ran to their end share these, so that a job with no success yet is not cut short."""
USUAL_TURNS = 10
MOST_CAUTION = 10.0
"""Every turn of a success is one more chance for noise to stop it, and a rule that has stopped the long
successes sees none to learn from. So where successes take more than the usual turns, the prior counts up to
this many times as much, and stops less."""


def rule_inputs(
    columns: Mapping[str, Any], past: Past | np.ndarray, *, failure: Any, priority: Any
) -> np.ndarray:
    """Return the `[inputs]` of one decision, or the `[rows, inputs]` of many, from features by name.

    `past` is the task's history, or its fields as `[fields, rows]`.
    """
    episodes, successes = past[:2]
    named = {
        **columns,
        "priority": priority,
        "failure": logit(np.clip(failure, 1e-6, 1 - 1e-6)),
        "task_success": np.log((successes + 0.25) / (episodes + 8)),
    }
    return np.array([named[name] for name in PRIOR], float).T


class CollectionRule(BaseModel, frozen=True):
    means: tuple[FiniteFloat, ...]
    scales: tuple[FiniteFloat, ...]
    """1 over each input's standard deviation."""
    weights: tuple[FiniteFloat, ...]
    """The linear model of the log-odds of going on. The last weight is its intercept."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if {len(self.means), len(self.scales), len(self.weights) - 1} != {len(PRIOR)}:
            raise ValueError("the weights do not match the inputs")
        return self

    def priority(self, inputs: np.ndarray) -> float:
        """Return a priority for the threshold 0. Above it, the chance of going on is the sharpened odds."""
        means, scales, weights = self._arrays
        log_odds = _standardised(inputs, means, scales) @ weights[:-1] + weights[-1]
        return float(-2 * SHARPNESS * log_odds)  # `gradual_chance` halves a priority

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.array(each) for each in (self.means, self.scales, self.weights)]


class Stakes(NamedTuple):
    """What going on brought after each decision, up to the episode's next one. Audits are weighted up."""

    episode: np.ndarray
    """`[rows]`, in rising order, as the next two are."""
    successes: np.ndarray
    costs: np.ndarray
    sure_successes: float
    sure_cost: float
    """These two came before any decision, so no rule changes them."""
    evidence: float
    """The number of successes that were really seen, with the imagined ones."""
    caution: float
    """From 1 to `MOST_CAUTION`."""

    @classmethod
    def of(
        cls,
        cells: tuple[np.ndarray, np.ndarray],
        *,
        costs: np.ndarray,
        weights: np.ndarray,
        success: np.ndarray,
        finished: np.ndarray,
    ) -> Self:
        """`costs` and `weights` are `[episodes, turns]`, and `cells` holds each decision's place in them.

        A turn's weight is 1 over its chance of being run, and 0 past the episode's end.
        """
        episode, turn = cells
        weights = np.minimum(weights, LARGEST_WEIGHT)
        final_weight = weights.max(axis=1)
        spent = (costs * weights).cumsum(axis=1)
        turns = (weights[success] > 0).sum() / max(1, success.sum())
        caution = float(np.clip((turns / USUAL_TURNS) ** 4, 1, MOST_CAUTION))
        imagined = caution * IMAGINED_SUCCESSES
        is_last = np.append(episode[1:] != episode[:-1], True)
        until = np.where(is_last, -1, np.roll(turn, -1))
        row_costs = spent[episode, until] - spent[episode, turn]
        row_successes = is_last * (success * final_weight)[episode]
        endings = is_last * (finished * final_weight)[episode]
        return cls(
            episode=episode,
            successes=row_successes + imagined * endings / max(1, endings.sum()),
            costs=row_costs,
            sure_successes=float(success @ final_weight - row_successes.sum()),
            sure_cost=float(spent[:, -1].sum() - row_costs.sum()),
            evidence=float(success.sum() + imagined),
            caution=caution,
        )


def fit_rule(inputs: np.ndarray, stakes: Stakes) -> CollectionRule:
    """Fit the rule on the `[rows, inputs]` of the decisions after which an episode went on."""
    from scipy.optimize import minimize  # it is slow to import, and every worker imports this module

    means = inputs.mean(axis=0)
    deviations = inputs.std(axis=0)
    scales = 1 / np.where(deviations < 1e-6, np.inf, deviations)
    matrix = np.column_stack([_standardised(inputs, means, scales), np.ones(len(inputs))])
    prior = np.array([*PRIOR.values(), PRIOR_INTERCEPT + np.log(stakes.caution)])
    penalties = stakes.caution * np.append(np.full(len(PRIOR), PENALTY), INTERCEPT_PENALTY)

    def loss_and_slope(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = matrix @ weights
        deciding = _lowest_so_far(log_odds, stakes.episode)  # an episode's chance never rises again
        chances = expit(log_odds[deciding])
        successes = stakes.sure_successes + stakes.successes @ chances + 1e-9
        cost = stakes.sure_cost + stakes.costs @ chances + 1e-9
        # A row gains by going on if its own successes for each token are above the job's.
        gains = (stakes.successes / successes - stakes.costs / cost) * chances * (1 - chances)
        away = weights - prior
        loss = penalties @ away**2 / 2 - stakes.evidence * np.log(successes / cost)
        return loss, penalties * away - stakes.evidence * np.bincount(deciding, gains, len(matrix)) @ matrix

    options = {"maxiter": 30, "ftol": 1e-5}
    # With few successes, out-of-fold scores can run against the outcome, which live scores will not do.
    bounds = [(None, 0 if name in SCORER_OUTPUTS else None) for name in (*PRIOR, "intercept")]
    weights = minimize(loss_and_slope, prior, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return CollectionRule(
        means=tuple(means.tolist()), scales=tuple(scales.tolist()), weights=tuple(weights.tolist())
    )


def _lowest_so_far(values: np.ndarray, episode: np.ndarray) -> np.ndarray:
    """Return, for each row, the row of its episode that has the lowest value up to there."""
    # Each episode is moved below all the earlier ones, so that one running minimum serves them all.
    shifted = values - episode * (np.ptp(values) + 1)
    is_lowest = shifted <= np.minimum.accumulate(shifted)
    return np.maximum.accumulate(np.arange(len(values)) * is_lowest)


def _standardised(inputs: np.ndarray, means: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return ((inputs - means) * scales).clip(-CLIP, CLIP)
