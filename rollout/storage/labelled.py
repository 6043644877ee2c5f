"""A stored collection without aborts, as the arrays that probes and calibration take."""

import logging
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ...calibration import Cascade, ScoreTable
from ...calibration.types import Promise
from ..gating.dataset import Dataset, Example, dataset_of, example_of
from ..gating.files import frozen
from ..gating.logs import follow
from ..types import Episode
from .runs import Manifest, read_episodes, read_manifest

log = logging.getLogger(__name__)

LABELLED = "labelled"
"""The phase of `doomcut run` that collects without aborts, and its subfolder."""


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

    def check_promise(self, promise: Promise) -> None:
        if promise == "pool" and self.manifest.config["calibration"]["promise"] != "pool":
            raise ValueError(
                "the promise `pool` needs tasks drawn independently: collect with calibration.promise=pool"
            )


def read_labelled(folder: Path) -> Labelled:
    if read_manifest(folder).phase == "gated":
        folder = folder / LABELLED
    manifest = read_manifest(folder)
    if manifest.mode == "abort":
        raise ValueError(
            f"{folder} was collected with aborts, which hide outcomes; calibrate on a collection made without"
        )
    stored = sorted(read_episodes(folder), key=lambda episode: episode.spec.visit)
    # Past the first gap of an interrupted run, only the episodes that finished quickly were stored.
    whole = [episode for index, episode in enumerate(stored) if episode.spec.visit == index]
    episodes = [episode for episode in whole if episode.success is not None]
    if len(episodes) < len(stored):
        log.warning(
            "Leaving out %d episodes that ended in errors, and %d that follow an interruption",
            len(whole) - len(episodes),
            len(stored) - len(whole),
        )
    if not episodes:
        raise ValueError(f"{folder} holds no finished episodes")
    return _arrays(manifest, stored[-1].spec.visit + 1, episodes)


def examples_in(folder: Path, data: Labelled) -> list[Example]:
    """The episodes of `read_labelled(folder)`, read again with their activations."""
    folder = folder / LABELLED if read_manifest(folder).phase == "gated" else folder
    stored = {episode.spec.episode_id: episode for episode in read_episodes(folder)}
    return [example_of(stored[episode.spec.episode_id]) for episode in data.episodes]


def read_shadowed(folder: Path, cascade: Cascade) -> ScoreTable:
    """The scores that this cascade's scorer gave, in a collection that it had no part in and left whole."""
    manifest = read_manifest(folder)
    if manifest.mode != "shadow" or manifest.cascade != cascade.digest:
        raise ValueError(f"{folder} must come from `collect gate.mode=shadow --cascade` with this cascade")
    if manifest.config["seed"] == cascade.source.get("seed"):
        raise ValueError(f"{folder} repeats the episodes that the cascade learnt from; set another seed")
    data = read_labelled(folder)
    data.check_promise(cascade.promise)
    if cascade.scorer and cascade.scorer.get("combined"):  # its priorities are not stored
        return follow(examples_in(folder, data), frozen(cascade).preview()).table
    return data.scored(
        np.array([data.episodes[row].scores[turn] for row, turn in zip(*data.cells, strict=True)])
    )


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
