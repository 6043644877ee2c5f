"""Reads a stored collection without aborts, as the examples that scorers are fitted and calibrated on."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...calibration import Cascade, ScoreTable
from ...calibration.types import Promise
from ..agent.tasks import SERIES
from ..gating.dataset import Dataset, dataset_of
from ..gating.examples import Example
from ..types import Episode
from .relabelling import check_relabelling, follows_reward, relabelled
from .runs import LABELLED, Manifest, read_episodes, read_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Labelled:
    manifest: Manifest
    visits: int
    """The number of visits that it drew from the start of its seed's series."""
    episodes: list[Episode]
    """Those that ran to their end, in the order of their visits."""
    examples: list[Example]
    data: Dataset

    def conditions(self, promise: Promise) -> dict[str, Any]:
        """Give the conditions under which a cascade that is made from these episodes holds."""
        conditions = dict(self.manifest.conditions)
        if "model.dtype" not in conditions:
            log.warning(
                "This run does not record its dtype, revision or depths, so its cascade cannot check them"
            )
        if promise == "new_tasks":
            del conditions["env.tasks"]
        return conditions

    def check_promise(self, promise: Promise) -> None:
        if promise == "pool" and self.manifest.config["calibration"]["promise"] != "pool":
            raise ValueError(
                "the promise `pool` needs tasks drawn independently, and these were not; "
                "collect with calibration.promise=pool"
            )

    def reward_hint(self) -> str:
        """Say how another `env.success_reward` would give more successes or failures, if one would."""
        success_at = self.manifest.success_at
        if not all(follows_reward(episode, success_at) for episode in self.episodes):
            return ""
        rewards = np.array([episode.reward for episode in self.episodes])
        success = np.array([episode.success for episode in self.episodes])
        count = "All"
        needs = "more"
        if not success.all():
            count = f"{success.sum():,} of the" if success.any() else "None of the"
            needs = "less"
            rewards = rewards[~success]
        whose = "Their" if len(rewards) == len(success) else "The other"
        low, median, high = np.quantile(rewards, [0, 0.5, 1])
        if low == high:
            return ""
        return (
            f"{count} {len(success):,} episodes reached env.success_reward, which is {success_at:g}. {whose} "
            f"rewards go from {low:g} to {high:g}, with a median of {median:g}. If a success needs {needs}, "
            "no new collection is needed: give that reward to `calibrate` or `evaluate` as --success-at, or "
            "to `run --resume` as env.success_reward"
        )


def read_labelled(folder: Path, success_at: float | None = None) -> Labelled:
    """With `success_at`, the episodes are read as if that had been their `env.success_reward`."""
    if read_manifest(folder).phase == "gated":
        folder = folder / LABELLED
    manifest = read_manifest(folder)
    if manifest.mode == "abort":
        raise ValueError(
            f"{folder} was collected with aborts, which hide outcomes; calibrate on episodes collected "
            "with gate.mode=shadow"
        )
    stored = sorted(read_episodes(folder), key=lambda episode: episode.spec.visit)
    # Past the first gap of an interrupted run, only the episodes that finished quickly were stored.
    whole = [episode for index, episode in enumerate(stored) if episode.spec.visit % SERIES == index]
    episodes = [episode for episode in whole if episode.success is not None]
    if len(episodes) < len(stored):
        log.warning(
            "Leaving out %d episodes that ended in errors, and %d that follow an interruption",
            len(whole) - len(episodes),
            len(stored) - len(whole),
        )
    if not episodes:
        raise ValueError(f"{folder} holds no finished episodes")
    if success_at is not None:
        check_relabelling(episodes, manifest.success_at, success_at)
        episodes = [relabelled(episode, success_at) for episode in episodes]
        config = manifest.config | {"env": manifest.config["env"] | {"success_reward": success_at}}
        conditions = manifest.conditions | {"env.success_reward": success_at}
        manifest = manifest.model_copy(update={"config": config, "conditions": conditions})
    visits = max(episode.spec.visit + 1 for episode in stored if episode.spec.visit < SERIES)
    examples = [episode.example() for episode in episodes]
    data = dataset_of(examples)
    _warn_of_faults(episodes, data)
    return Labelled(manifest=manifest, visits=visits, episodes=episodes, examples=examples, data=data)


def _warn_of_faults(episodes: list[Episode], data: Dataset) -> None:
    """`dataset_of` leaves out a turn that lacks a signal, or else a signal that many turns lack."""
    faults = []
    for episode in episodes:
        for index, turn in enumerate(episode.steps[:-1]):
            finite_states = episode.activations is None or np.isfinite(episode.activations[index]).all()
            if not (finite_states and math.isfinite(sum(turn.logprobs))):
                faults.append(f"episode {episode.spec.episode_id}, turn {index + 1}")
    if not faults:
        return
    message = f"A log-probability or an activation is not finite in {'; '.join(faults[:3])}"
    if len(faults) > 3:
        message += f"; and {len(faults) - 3:,} more"
    decisions = data.table.decisions.sum()
    message += f". {decisions - len(data.rows)} of {decisions} turns go unscored"
    unread = [f"layer {layer}" for layer in sorted(episodes[0].layers) if layer not in data.rows.activations]
    if "logprob" not in data.rows.signals:
        unread.append("the log-probabilities")
    if unread:
        message += f", and no scorer reads {' or '.join(unread)}, where that is common"
    log.warning("%s", message)


def read_shadowed(folder: Path, cascade: Cascade) -> ScoreTable:
    """Read the scores that a cascade gave to a collection that it had no part in, and left whole."""
    manifest = read_manifest(folder)
    if manifest.mode != "shadow" or manifest.cascade != cascade.digest:
        raise ValueError(f"{folder} must come from `collect gate.mode=shadow --cascade` with this cascade")
    if manifest.config["seed"] == cascade.source.get("seed"):
        raise ValueError(
            f"{folder} repeats the episodes that the cascade learnt from; collect with another seed"
        )
    run = read_labelled(folder)
    run.check_promise(cascade.promise)
    table = run.data.table
    # A scorer's own priorities are not stored. A bound needs only to know where they passed the threshold.
    priorities = np.full(table.scores.shape, -np.inf)
    for row, episode in enumerate(run.episodes):
        table.scores[row, : len(episode.scores)] = episode.scores
        if episode.flag_round:
            priorities[row, episode.flag_round - 1] = np.inf
    return replace(table, priorities=priorities)
