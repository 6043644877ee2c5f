"""The training jobs, and what every arm of one has in common: the policy, the goals and a group's size."""

import json
import os
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from doomcut.envs.cache import digest, drafting
from doomcut.envs.webshop.suite import WebShopSuite
from doomcut.rollout import Config, load_config
from doomcut.rollout.engines.hf.engine import find_device

GROUP = 8
CLONING_STEPS = 1000

Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings that override the job's config, as `key=value`.", show_default=False),
]
Out = Annotated[
    Path, typer.Option(help="The folder for the results. Those that it holds for the same inputs are reused.")
]
Policy = Annotated[
    Path | None,
    typer.Option(help="The policy model's folder or name. By default a small one is trained from scratch."),
]
Goals = Annotated[
    int | None, typer.Option(min=1, help="How many tasks to use, in place of the job's number.")
]
Shop = Annotated[
    Path | None,
    typer.Option(help="A folder of WebShop's data. By default, what `doomcut prepare webshop` made."),
]


@dataclass(frozen=True)
class Job:
    title: str
    source: str
    """A config's name or path."""
    settings: tuple[str, ...]
    goals: int
    prompts: int
    """How many episodes of each goal a validation runs."""
    tokens: int
    """A run's budget. A job that learns slowly needs more, to tell its arms apart."""

    def settings_with(self, overrides: Sequence[str] | None, shop: Path | None) -> tuple[str, ...]:
        settings = ["runtime=local", *self.settings]
        if shop and self.source == _SHOPPER:
            settings.append(f"env.data_dir={json.dumps(str(shop))}")
        return (*settings, *(overrides or ()))


_SHOPPER = str(Path(__file__).parents[1] / "small-shopper.yaml")
JOBS = {
    "textcraft": Job(
        "TextCraft", "small-policy", ("limits.turns=12",), goals=100, prompts=3, tokens=1_500_000
    ),
    "deep": Job(
        "Deep TextCraft",
        "small-policy",
        ("limits.turns=16", "env.depths=[3]"),
        goals=25,
        prompts=16,
        tokens=2_000_000,
    ),
    "webshop": Job("WebShop", _SHOPPER, (), goals=50, prompts=6, tokens=1_500_000),
}


def job_named(name: str) -> Job:
    if name not in JOBS:
        raise ValueError(f"--job takes {', '.join(JOBS)}, not {name}")
    return JOBS[name]


@dataclass(frozen=True)
class Size:
    """How large the policy and the experiment are on a device."""

    device: str
    width: int
    layers: int
    settings: tuple[str, ...]
    jobs: tuple[str, ...]
    arms: str
    seeds: int
    processes: int
    batch_factor: int
    """It multiplies each arm's batch, which was tuned on a CPU."""
    tokens: int | None = None
    """A budget for each run, in place of the job's."""


def fit_for(overrides: Sequence[str]) -> Size:
    on_device = [setting for setting in overrides if setting.startswith("engine.device=")]
    device = find_device(config_of("unused", *on_device).engine.device)
    if device == "cpu":
        return Size(
            device,
            width=128,
            layers=3,
            settings=(),
            jobs=tuple(JOBS),
            arms="controls",
            seeds=3,
            processes=min(2, os.cpu_count() or 1),
            batch_factor=1,
        )
    return Size(
        device,
        width=256,
        layers=4,
        settings=("workers.slots=64",),
        jobs=("textcraft",),
        arms="claim",
        seeds=2,
        processes=2,
        batch_factor=2,
        tokens=1_000_000,
    )


def policy_in(out: Path, size: Size, config: Config | None = None) -> Path:
    """Return the tiny policy for a config, or else for TextCraft. It is cloned unless the folder has it."""
    from .. import shopper, small_policy

    catalogue = config.env.catalogue if config and isinstance(config.env, WebShopSuite) else None
    code = [Path(str(module.__file__)).read_text() for module in (small_policy, shopper)]
    key = digest([code, size.width, size.layers, CLONING_STEPS, catalogue and catalogue.fingerprint])
    folder = out / f"policy-{key}"
    out.mkdir(parents=True, exist_ok=True)
    with drafting(folder) as draft:
        if draft:
            draft.rmdir()
            small_policy.main(
                draft,
                steps=CLONING_STEPS,
                width=size.width,
                layers=size.layers,
                device=size.device,
                shop=catalogue.folder if catalogue else None,
            )
    return folder


def config_of(policy: Path | str, *overrides: str, source: str = "small-policy") -> Config:
    return load_config(source, [f"model.name={json.dumps(str(policy))}", *overrides])


def goals_of(config: Config, count: int) -> list[str]:
    """Return the same goals for every seed. No two are of one unit, such as a product of WebShop."""
    by_unit: dict[str, list[str]] = defaultdict(list)
    for name in config.env.task_names():
        by_unit[config.env.unit_of(name)].append(name)
    rng = random.Random(0)
    chosen = rng.sample(list(by_unit.values()), min(count, len(by_unit)))
    return [rng.choice(own_names) for own_names in chosen]
