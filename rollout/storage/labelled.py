"""A stored collection without aborts, as the arrays that probes and calibration take."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...calibration import Cascade, ScoreTable
from ...calibration.types import Promise
from ..agent.tasks import SERIES
from ..gating.dataset import Dataset, Example, dataset_of, example_of
from ..gating.files import frozen
from ..gating.logs import follow
from ..types import Episode
from .relabelling import check_relabelling, follows_reward, relabelled
from .runs import LABELLED, Manifest, read_episodes, read_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Labelled(Dataset):
    manifest: Manifest
    visits: int
    errors: np.ndarray
    """`[episodes, rounds]`: the replies so far that were rejected, malformed or cut off."""
    turns: np.ndarray
    """`[episodes, rounds]`: the turns completed so far."""
    repeats: np.ndarray
    """`[episodes, rounds]`: the actions so far that had been tried before."""
    episodes: list[Episode]
    """Without their activations."""
    auditor_tokens: np.ndarray | None = None
    """`[episodes, rounds]`: what the judge's readings cost, in the policy's tokens."""

    def counters(self) -> dict[str, np.ndarray]:
        """A run knows its errors, and its retries, which are no turns."""
        own = {"turn_cap": self.turns, "repeated_action": self.repeats, "error_count": self.errors}
        return super().counters() | own

    @property
    def mark_too_high(self) -> bool:
        """Whether nothing succeeds, and a lower `env.success_reward` would tell some episodes from others."""
        return not self.table.success.any() and self._mark_matters

    @property
    def _mark_matters(self) -> bool:
        by_reward = all(follows_reward(episode, self.manifest.success_at) for episode in self.episodes)
        return by_reward and self.rewards.min() < self.rewards.max()

    def about_the_mark(self) -> str:
        """For a collection that lacks successes or failures. Empty where no other mark would give more."""
        success = self.table.success
        rewards = self.rewards if success.all() else self.rewards[~success]
        if not self._mark_matters or rewards.min() == rewards.max():
            return ""
        low, median, high = np.quantile(rewards, [0, 0.5, 1])
        count = (
            "All" if success.all() else "None of the" if not success.any() else f"{success.sum():,} of the"
        )
        return (
            f"{count} {len(success):,} episodes reached env.success_reward, which is "
            f"{self.manifest.success_at:g}. {'The other' if success.any() != success.all() else 'Their'} "
            f"rewards go from {low:g} to {high:g}, with a median of {median:g}. If a success needs "
            f"{'more' if success.all() else 'less'}, no new collection is needed: give that reward to "
            "`calibrate` or `evaluate` as --success-at, or to `run --resume` as env.success_reward"
        )

    def check_promise(self, promise: Promise) -> None:
        if promise == "pool" and self.manifest.config["calibration"]["promise"] != "pool":
            raise ValueError(
                "the promise `pool` needs tasks drawn independently, and these were not; "
                "collect with calibration.promise=pool"
            )


def read_labelled(folder: Path, success_at: float | None = None) -> Labelled:
    """With `success_at`, as if it had been collected with that `env.success_reward`."""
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
    data = _arrays(manifest, max(e.spec.visit + 1 for e in stored if e.spec.visit < SERIES), episodes)
    _warn_of_faults(episodes, data)
    return data


def _warn_of_faults(episodes: list[Episode], data: Labelled) -> None:
    """`dataset_of` leaves out a turn that lacks a signal, or else a signal that many turns lack."""
    faults = [
        f"episode {episode.spec.episode_id}, turn {index + 1}"
        for episode in episodes
        for index, turn in enumerate(episode.steps[:-1])
        if not math.isfinite(sum(turn.logprobs))
        or (episode.activations is not None and not np.isfinite(episode.activations[index]).all())
    ]
    if not faults:
        return
    layers = sorted({*episodes[0].layers} - {*data.rounds.activations})
    unread = [f"layer {n}" for n in layers] + ["the log-probabilities"] * (
        "logprob" not in data.rounds.features
    )
    log.warning(
        "A log-probability or an activation is not finite in %s%s. %d of %d turns go unscored%s",
        "; ".join(faults[:3]),
        f"; and {len(faults) - 3:,} more" * (len(faults) > 3),
        data.table.decisions.sum() - len(data.rounds.round),
        data.table.decisions.sum(),
        f", and no scorer reads {' or '.join(unread)}, where that is common" * bool(unread),
    )


def examples_in(folder: Path, data: Labelled) -> list[Example]:
    """The episodes of `read_labelled(folder)`, read again with their activations."""
    folder = folder / LABELLED if read_manifest(folder).phase == "gated" else folder
    stored = {episode.spec.episode_id: episode.activations for episode in read_episodes(folder)}
    return [example_of(replace(each, activations=stored[each.spec.episode_id])) for each in data.episodes]


def read_shadowed(folder: Path, cascade: Cascade) -> ScoreTable:
    """The scores that this cascade's scorer gave, in a collection that it had no part in and left whole."""
    manifest = read_manifest(folder)
    if manifest.mode != "shadow" or manifest.cascade != cascade.digest:
        raise ValueError(f"{folder} must come from `collect gate.mode=shadow --cascade` with this cascade")
    if manifest.config["seed"] == cascade.source.get("seed"):
        raise ValueError(
            f"{folder} repeats the episodes that the cascade learnt from; collect with another seed"
        )
    data = read_labelled(folder)
    data.check_promise(cascade.promise)
    if cascade.scorer and cascade.scorer.get("combined"):  # its priorities are not stored
        return follow(examples_in(folder, data), frozen(cascade).preview()).table
    scores = data.table.scores.copy()
    for row, episode in enumerate(data.episodes):
        scores[row, : len(episode.scores)] = episode.scores
    return replace(data.table, scores=scores)


def _arrays(manifest: Manifest, visits: int, episodes: list[Episode]) -> Labelled:
    data = dataset_of(list(map(example_of, episodes)))
    errors, repeats, ends = (np.zeros_like(data.table.tokens) for _ in range(3))
    for row, episode in enumerate(episodes):
        actions = [turn.action for turn in episode.steps]
        repeats[row, : episode.calls] = [action in actions[:index] for index, action in enumerate(actions)]
        errors[row, : episode.calls] = [turn.erred for turn in episode.steps]
        going_on = [turn.paused or later.retry for turn, later in pairwise(episode.steps)]
        ends[row, : episode.calls] = np.logical_not([*going_on, False])
    return Labelled(
        **vars(data),
        manifest=manifest,
        visits=visits,
        errors=errors.cumsum(axis=1),
        turns=ends.cumsum(axis=1),
        repeats=repeats.cumsum(axis=1),
        episodes=[replace(episode, activations=None) for episode in episodes],
    )
