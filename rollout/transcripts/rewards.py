"""Reads a record's reward, which may be a weighted sum of fields, and checks what else the log says of it."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...calibration.csv_header import folded
from .fields import TASKS, Record, as_reward, listed
from .types import LoggedEpisode

_NUMBER = r"\d*\.?\d+(?:e-?\d+)?"
_TERM = re.compile(
    rf"\s*(?P<sign>[+-]?)\s*(?:(?P<before>{_NUMBER})\s*\*)?(?P<name>.+?)(?:\*\s*(?P<after>{_NUMBER})\s*)?"
    r"(?=\+|\s-|$)"
)
_NUMBER_CELL = re.compile(r"|nan|[+-]?[.,]?\d[\d.,]*(?:e[+-]?\d+)?", re.IGNORECASE)
_NOT_REWARDS = {
    *map(folded, ("step", "advantage", "prompt", "completion", "doomcut_aborted", "image", "id", *TASKS)),
    *map(folded, ("", "Unnamed: 0")),  # the index that pandas adds to a CSV
}


class Summed(NamedTuple):
    """A row of TRL's table."""

    group: Hashable
    terms: dict[str, float | None]
    advantage: float


def weights_in(formula: str) -> dict[str, float]:
    """Read `correct + 0.2*format` as the weight of each field. A minus needs a space before it."""
    weights: dict[str, float] = defaultdict(float)
    for term in _TERM.finditer(formula):
        weight = float(term["before"] or 1) * float(term["after"] or 1)
        weights[term["name"].strip()] += -weight if term["sign"] == "-" else weight
    return dict(weights)


def weighted_sum(record: Record, weights: Mapping[str, float]) -> float | None:
    """As in TRL, a field that is null adds nothing, and there is no reward if all are."""
    terms = []
    for field, weight in weights.items():
        value = as_reward(record.get(field), field)
        if value is not None:
            terms.append(weight * value)
    return sum(terms) if terms else None


def trl_columns(record: Record) -> dict[str, float | None]:
    """Return the columns of TRL's table that may be reward functions: those that hold numbers."""
    is_csv = isinstance(record.get("step"), str)
    columns = {}
    for name, value in record.fields.items():
        is_number = value is None or type(value) in (int, float)
        if is_csv and isinstance(value, str):
            is_number = bool(_NUMBER_CELL.fullmatch(value.strip()))
        if is_number and folded(name) not in _NOT_REWARDS:
            with suppress(ValueError):  # A logged answer may look like a number, and be none.
                columns[name] = as_reward(value, name)
    return columns


def give_advantages(rows: Iterable[Summed]) -> bool:
    """Return whether the plain sums of the columns are the rewards from which TRL got its advantages.

    TRL saves no weights, and does not mark the columns that are only logged. But within a group, its
    advantages rise with the reward in a straight line.
    """
    groups = defaultdict(list)
    values = defaultdict(set)
    for row in rows:
        if any(value is not None for value in row.terms.values()):
            groups[row.group].append((sum(value or 0 for value in row.terms.values()), row.advantage))
        for name, value in row.terms.items():
            if value is not None:
                values[name].add((row.group, value))
    for found in values.values():
        # Such a column describes the task, as its answer does, and no advantage would show it.
        if len(found) == len({group for group, _ in found}) and len({value for _, value in found}) > 1:
            return False
    fits = []
    for pairs in groups.values():
        rewards, advantages = (column - column.mean() for column in np.array(pairs, float).T)
        if np.ptp(advantages) > 1e-3:
            slope = max(0.0, rewards @ advantages / (rewards @ rewards + 1e-12))
            fits.append(np.abs(advantages - slope * rewards).max() < 0.01 * np.ptp(advantages))
    # A prompt that is twice in a batch makes two groups, which the table does not tell apart.
    return sum(fits) >= 0.95 * len(fits)


def doubt_about_success(highest_terms: Mapping[str, float]) -> str:
    """With rewards for an answer and for its format, a sum of 1 may be a wrong answer in the right format."""
    enough = [name for name, highest in highest_terms.items() if highest >= 1]
    if len(enough) < 2:
        return ""
    return (
        f"the reward is a sum, in which each of {listed(map(repr, enough), 10)} can reach 1 alone, so it is "
        f"unclear which episodes succeeded. Name the one that tells, as in --reward {enough[0]!r}, or give "
        "the least sum of a success with --success-at (in Python, `reward` and `success_at`)"
    )


def tell_success(episodes: Sequence[LoggedEpisode]) -> bool:
    """Return whether their field `success` is the outcome. In some logs it only says that nothing crashed."""
    rewarded = [each for each in episodes if each.reward is not None]
    lowest = min((each.reward or 0 for each in rewarded), default=0)
    return not any(each.success and each.reward == lowest for each in rewarded)
