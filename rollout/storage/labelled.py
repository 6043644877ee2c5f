"""A stored collection without aborts, as the arrays that probes and calibration take."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...calibration import Cascade, ScoreTable
from ...calibration.types import Promise
from ...envs.cache import digest
from ...probes import Rounds
from .. import Episode, TurnStatus, read_episodes
from ..tabulate import tabulate
from .runs import Manifest, read_manifest

log = logging.getLogger(__name__)

LABELLED = "labelled"
"""The phase of `doomcut run` that collects without aborts, and its subfolder."""


@dataclass(frozen=True, eq=False)
class Labelled:
    manifest: Manifest
    visits: int
    table: ScoreTable
    """With no scores yet."""
    errors: np.ndarray
    """`[episodes, rounds]`: the replies so far that were rejected, malformed or cut off."""
    turns: np.ndarray
    """`[episodes, rounds]`: the turns completed so far."""
    rounds: Rounds
    """In the order of `table.decisions.nonzero()`."""
    repeats: np.ndarray
    """`[episodes, rounds]`: the actions so far that had been tried before."""
    episodes: list[Episode]
    """Without their activations."""
    auditor_tokens: np.ndarray | None = None
    """`[episodes, rounds]`: what the auditor's readings cost, in the policy's tokens."""

    def check_promise(self, promise: Promise) -> None:
        if promise == "pool" and self.manifest.config["calibration"]["promise"] != "pool":
            raise ValueError(
                "the promise `pool` needs tasks drawn independently: collect with calibration.promise=pool"
            )

    def rounds_of(self, episodes: np.ndarray) -> tuple[np.ndarray, Rounds]:
        """For a mask over the episodes: the mask over the rows of `rounds`, and those rows."""
        rows, all_ = episodes[self.table.decisions.nonzero()[0]], self.rounds
        activations = {layer: values[rows] for layer, values in all_.activations.items()}
        auditor = all_.auditor and (all_.auditor[0], all_.auditor[1][rows])
        return rows, Rounds(
            all_.task[rows], all_.round[rows], all_.failed[rows], all_.behaviour[rows], activations, auditor
        )

    def scored(self, scores: np.ndarray) -> ScoreTable:
        """The table, given a score for each row of `rounds`."""
        filled = self.table.scores.copy()
        filled[self.table.decisions] = scores
        return replace(self.table, scores=filled)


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


def read_shadowed(folder: Path, cascade: Cascade) -> ScoreTable:
    """The scores that this cascade's scorer gave, in a collection that it had no part in and left whole."""
    manifest = read_manifest(folder)
    if manifest.mode != "shadow" or manifest.cascade != digest(cascade.model_dump(mode="json")):
        raise ValueError(f"{folder} must come from `collect gate.mode=shadow --cascade` with this cascade")
    if manifest.config["seed"] == cascade.source.get("seed"):
        raise ValueError(f"{folder} repeats the episodes that the cascade learnt from; set another seed")
    data = read_labelled(folder)
    data.check_promise(cascade.promise)
    return data.scored(np.array([score for e in data.episodes for score in e.scores[: e.calls - 1]]))


def _arrays(manifest: Manifest, visits: int, episodes: list[Episode]) -> Labelled:
    table, rounds = tabulate(episodes)
    errors, repeats, ends = (np.zeros_like(table.tokens) for _ in range(3))
    for row, episode in enumerate(episodes):
        actions = [turn.action for turn in episode.steps]
        repeats[row, : episode.calls] = [action in actions[:index] for index, action in enumerate(actions)]
        errors[row, : episode.calls] = [turn.status != TurnStatus.OK for turn in episode.steps]
        ends[row, : episode.calls] = [*(not turn.retry for turn in episode.steps[1:]), True]
    return Labelled(
        manifest,
        visits,
        table,
        errors.cumsum(axis=1),
        ends.cumsum(axis=1),
        rounds,
        repeats.cumsum(axis=1),
        [replace(episode, activations=None) for episode in episodes],
    )
