"""What every arm has in common: the policy, the goals and the size of a group."""

import json
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from doomcut.envs.cache import digest, drafting
from doomcut.rollout import Config, load_config
from doomcut.rollout.engines.hf.engine import find_device

GROUP = 8
CLONING_STEPS = 1000

Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        help="Settings that override the config `small-policy`, as `key=value`.", show_default=False
    ),
]
Out = Annotated[
    Path, typer.Option(help="The folder for the results. Those that it holds for the same inputs are reused.")
]
Policy = Annotated[
    Path | None,
    typer.Option(help="The folder of the policy model. By default a small one is trained from scratch."),
]
Goals = Annotated[int, typer.Option(min=1, help="How many TextCraft tasks to use, of depths 1 to 3.")]


@dataclass(frozen=True)
class Size:
    """Of the policy and of the experiment."""

    device: str
    width: int
    layers: int
    settings: tuple[str, ...]
    arms: str
    seconds: float
    seeds: int
    jobs: int
    batch_factor: int
    """On each arm's batch, which was tuned on a CPU."""


def fit_for(overrides: Sequence[str]) -> Size:
    device = find_device(config_of("unused", *overrides).engine.device)
    if device == "cpu":
        return Size(device, 128, 3, ("limits.turns=12",), "controls", 120, 5, min(2, os.cpu_count() or 1), 1)
    return Size(device, 256, 4, ("limits.turns=12", "workers.slots=64"), "claim", 100, 2, 2, 2)


def policy_in(out: Path, size: Size) -> Path:
    """Cloned from TextCraft's solver now, unless the folder has it."""
    from .. import small_policy

    out.mkdir(parents=True, exist_ok=True)
    key = digest([Path(small_policy.__file__).read_text(), size.width, size.layers, CLONING_STEPS])
    with drafting(folder := out / f"policy-{key}") as draft:
        if draft:
            draft.rmdir()
            small_policy.main(draft, CLONING_STEPS, 0, size.width, size.layers, size.device)
    return folder


def config_of(policy: Path | str, *overrides: str) -> Config:
    return load_config("small-policy", [f"model.name={json.dumps(str(policy))}", *overrides])


def goals_of(config: Config, count: int) -> list[str]:
    """The same for every seed."""
    names = list(config.env.task_names())
    return random.Random(0).sample(names, min(count, len(names)))
