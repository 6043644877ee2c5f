"""Reads whether an episode succeeded from the result of verl's reward function."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ...gating.named_rewards import SuccessRule
from ...gating.outcome import is_all_or_nothing

_NOT_PARTS = ("score", "overlong", "overlong_reward")
"""The total itself, and what verl's reward manager `dapo` adds to a result."""


def succeeded(rule: SuccessRule, reward: float, result: Mapping[str, Any]) -> bool | None:
    """`result` is what verl keeps as `reward_extra_info`. It files a bare number under `acc`."""
    parts = {key: float(value) for key, value in result.items() if isinstance(value, Real | np.bool_)}
    if "acc" in parts and not rule.total_decides:
        # This is verl's name for correctness, by which it validates. It holds no penalty for length.
        return rule.judge(parts["acc"], parts, summed=["acc"])
    # verl does not say which keys were summed. Beside a reward of 0 or 1, they are taken for statistics.
    summed = [] if is_all_or_nothing(reward) else [key for key in parts if key not in _NOT_PARTS]
    return rule.judge(reward, parts, summed)
