"""Measures the bias that a trainer's clipping brings back, from every way in which each episode can end."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from doomcut import Gate, Outcome, Session
from doomcut.rollout import Episode
from doomcut.rollout.gating.batches import GateBatch
from doomcut.rollout.gating.draws import audit_draw
from doomcut.rollout.gating.outcome import advantages_before_skips

from .replays import gated, run_through
from .rl.job import GROUP
from .sheets import Sheet
from .sketches import Sketched

FLOORS = (0.05, 0.1, 0.3)
BATCHES = (32, 256)
DRAWS = 4000
LARGE_WEIGHT = 2.0


class Endings(NamedTuple):
    """The ways in which an episode can end. The first is that it is never aborted."""

    chances: np.ndarray
    """`[endings]`."""
    advantages: np.ndarray
    """`[endings, turns]`."""

    @property
    def mean(self) -> np.ndarray:
        return self.chances @ self.advantages


def measure_clipping(data: Sketched) -> Sheet:
    """Gates learn from the first half of the episodes, and are measured on the second."""
    half = len(data.episodes) // GROUP // 2 * GROUP
    rows = []
    for floor in FLOORS:
        gate, _ = gated(data.episodes[:half], {"audit_probability": floor, "skip_below": 0}, seed=0)
        state = gate.snapshot()
        state.budget.successes += 10**6  # as in a long run, where the least chance is in force
        batch = Gate.load(state).open_batch(len(data.episodes))
        if not batch.scored:
            continue
        survivors = [_survivor(batch, episode) for episode in data.episodes[half:]]
        endings = [_endings(survivors, index) for index in range(len(survivors))]
        without_aborts = [Endings(np.ones(1), each.mean[None]) for each in endings]
        success = np.array([bool(each.success) for each in survivors])
        rare = success & np.array([each.weight >= LARGE_WEIGHT for each in survivors])
        row = [
            f"{floor:g}",
            f"{_ratio_clip_error(endings, data.episodes[half:]):.1%}",
            f"{rare.sum() / max(1, success.sum()):.1%}",
        ]
        for size in BATCHES:
            if rare.any():
                kept = _kept(endings, data.sketches[half:], rare, size)
                kept_anyway = _kept(without_aborts, data.sketches[half:], rare, size)
                row.append(f"{kept:.0%} / {kept_anyway:.0%}")
            else:
                row.append("")
        rows.append(row)
    header = ["Least chance", "Ratio clip", "Rare successes", *(f"Kept, batch of {size}" for size in BATCHES)]
    note = (
        "Ratio clip: the error in a clipped token's advantage, over the mean size of an advantage. Rare "
        f"successes have a weight of {LARGE_WEIGHT:g} or more. Kept: the share of their credit that "
        "is left when every step's gradient norm is clipped, with aborts / without."
    )
    return Sheet("The bias from clipping", header, rows or [["Too few episodes to fit a gate"]], note)


def _survivor(batch: GateBatch, episode: Episode) -> Outcome:
    """Returns the episode's outcome under a sample number whose draw no chance can fall to."""
    task = episode.spec.task
    visit = episode.spec.visit
    seed = batch.setup(task, visit).seed
    sample = next(n for n in itertools.count() if audit_draw(seed, task, visit, n) < batch.audit_probability)
    return run_through(Session(batch, batch.setup(task, visit), task, visit, sample), episode)


def _endings(survivors: list[Outcome], index: int) -> Endings:
    survivor = survivors[index]
    start = index // GROUP * GROUP
    others = survivors[start:index] + survivors[index + 1 : start + GROUP]
    chances = [survivor.audit_probability or 1]
    outcomes = [survivor]
    # It may be aborted wherever its chance of going on falls.
    for turn, (before, after) in enumerate(itertools.pairwise((1, *survivor.chances))):
        if after < before:
            chances.append(before - after)
            outcomes.append(_aborted_after(turn, survivor))
    advantages = np.zeros((len(outcomes), survivor.turns))
    for row, outcome in zip(advantages, outcomes, strict=True):
        row[: outcome.turns] = advantages_before_skips([outcome, *others])[0]
    return Endings(np.array(chances), advantages)


def _aborted_after(turn: int, survivor: Outcome) -> Outcome:
    return replace(
        survivor,
        turns=turn,
        reward=None,
        success=None,
        aborted=True,
        audit_probability=survivor.chances[turn],
        forecasts=survivor.forecasts[: turn + 1],
        variances=survivor.variances[: turn + 1],
        chances=survivor.chances[: turn + 1],
    )


def _ratio_clip_error(endings: list[Endings], episodes: list[Episode]) -> float:
    """Past its range, a ratio clip keeps the advantages of one sign, and the draw can change that sign."""
    error = 0.0
    size = 0.0
    for own, episode in zip(endings, episodes, strict=True):
        tokens = [turn.tokens for turn in episode.steps]
        error += (own.chances @ own.advantages.clip(0) - own.mean.clip(0)) @ tokens
        size += np.abs(own.mean) @ tokens
    return float(error / (size or 1))


def _kept(endings: list[Endings], sketches: list[np.ndarray], rare: np.ndarray, size: int) -> float:
    """Returns the mean factor by which the clip shrinks a step with a rare success, over that of any step."""
    rng = np.random.default_rng(0)
    gradients = np.vstack([own.advantages @ sketch for own, sketch in zip(endings, sketches, strict=True)])
    survivor_rows = np.cumsum([0] + [len(own.chances) for own in endings])
    # An episode's chances add up to 1, so one uniform number picks both an episode and its ending.
    bounds = np.concatenate([own.chances for own in endings]).cumsum()
    usual = []
    with_rare = []
    for _ in range(DRAWS):
        drawn = np.searchsorted(bounds, len(endings) * rng.random(size)).clip(max=len(bounds) - 1)
        others = gradients[drawn[1:]].sum(axis=0)
        rare_row = survivor_rows[rng.choice(np.flatnonzero(rare))]
        usual.append(1 / np.linalg.norm(others + gradients[drawn[0]]))
        with_rare.append(1 / np.linalg.norm(others + gradients[rare_row]))
    return float(np.mean(with_rare) / np.mean(usual))
