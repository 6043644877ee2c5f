"""What every arm has in common: the policy, the goals and the size of a group."""

import json
import random
from pathlib import Path

from ....rollout import Config, load_config

GROUP = 8


def config_of(policy: Path | str, *overrides: str) -> Config:
    return load_config("small-policy", [f"model.name={json.dumps(str(policy))}", *overrides])


def goals_of(config: Config, count: int) -> list[str]:
    """The same for every seed."""
    names = list(config.env.task_names())
    return random.Random(0).sample(names, min(count, len(names)))
