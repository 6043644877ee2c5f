"""How much bias a trainer's clipping brings back, from every way in which each episode's coin can fall."""

import itertools
from dataclasses import replace

import numpy as np

from doomcut.rollout import Episode
from doomcut.rollout.gating import Gate, Outcome
from doomcut.rollout.gating.controller import OnlineController
from doomcut.rollout.gating.outcome import group_credits
from doomcut.rollout.gating.rule import Rule

from .rl.job import GROUP
from .sheets import Sheet
from .sketches import Sketched
from .variance import gated, run_through

FLOORS = (0.05, 0.1, 0.3)
BATCHES = (32, 256)
DRAWS = 4000
LARGE_WEIGHT = 2.0


def endings(survivor: Outcome) -> list[tuple[float, Outcome]]:
    """With their probabilities, from the outcome of an episode that no coin stopped. That comes first."""
    chances, found = survivor.chances, [(survivor.audit_probability or 1, survivor)]
    for turn, (before, after) in enumerate(itertools.pairwise((1, *chances))):
        if after < before:
            cut = {
                name: getattr(survivor, name)[: turn + 1] for name in ("forecasts", "variances", "chances")
            }
            ending = {"turns": turn, "reward": None, "success": None, "aborted": True}
            found.append((before - after, replace(survivor, **cut, **ending, audit_probability=after)))
    return found


def measure_clipping(data: Sketched) -> Sheet:
    half, rows = len(data.episodes) // GROUP // 2 * GROUP, []
    for floor in FLOORS:
        gate = gated(Sketched(data.episodes[:half], []), {"audit_probability": floor, "skip_below": 0}, 0)[0]
        assert isinstance(gate.controller, OnlineController)
        gate.controller.budget.successes += 10**6  # as in a long run, where the least chance is in force
        if not (rule := gate.open_batch(len(data.episodes))).predictor:
            continue
        survivors = [_survivor(gate, rule, episode) for episode in data.episodes[half:]]
        ways = [_ways(survivors, index) for index in range(len(survivors))]
        rare = np.array([bool(each.success) and each.weight >= LARGE_WEIGHT for each in survivors])
        kept = [
            " / ".join(
                f"{_kept(ways, data.sketches[half:], rare, size, coins):.0%}" for coins in (True, False)
            )
            for size in BATCHES
            if rare.any()
        ]
        share = rare.sum() / max(1, sum(bool(each.success) for each in survivors))
        flipped = _flipped(ways, data.episodes[half:])
        rows.append([f"{floor:g}", f"{flipped:.1%}", f"{share:.1%}", *(kept or [""] * len(BATCHES))])
    header = ["Least chance", "Ratio clip", "Rare successes", *(f"Kept, batch of {size}" for size in BATCHES)]
    note = (
        "Ratio clip: the error in a clipped token's advantage, over the mean size of an advantage. Rare "
        f"successes have a weight of {LARGE_WEIGHT:g} or more. Kept: the share of their credit that "
        "is left when every step's gradient norm is clipped, with aborts / without."
    )
    return Sheet("The bias from clipping", header, rows or [["Too few episodes to fit a gate"]], note)


Ways = tuple[np.ndarray, np.ndarray]
"""An episode's `[endings]` probabilities, and its `[endings, turns]` advantages."""


def _survivor(gate: Gate, rule: Rule, episode: Episode) -> Outcome:
    spec = episode.spec
    coins = (replace(spec, seed=seed).stream("audit").random() for seed in itertools.count())
    seed = next(seed for seed, coin in enumerate(coins) if coin < rule.audit_probability)
    terms = rule.terms_for(spec.task, spec.visit)
    return run_through(gate.start(spec.task, spec.visit, spec.sample, seed=seed, terms=terms), episode)


def _ways(survivors: list[Outcome], index: int) -> Ways:
    own, start = survivors[index], index // GROUP * GROUP
    others = survivors[start:index] + survivors[index + 1 : start + GROUP]
    chances, outcomes = zip(*endings(own), strict=True)
    credits = [group_credits([each, *others])[0] + [0] * (own.turns - each.turns) for each in outcomes]
    return np.array(chances), np.array(credits)


def _flipped(ways: list[Ways], episodes: list[Episode]) -> float:
    """Past its range, a ratio clip keeps the advantages of one sign, and a coin can change that sign."""
    error = size = 0.0
    for (chances, credits), episode in zip(ways, episodes, strict=True):
        tokens, mean = [turn.tokens for turn in episode.steps], chances @ credits
        error += (chances @ credits.clip(0) - mean.clip(0)) @ tokens
        size += np.abs(mean) @ tokens
    return float(error / (size or 1))


def _kept(ways: list[Ways], sketches: list[np.ndarray], rare: np.ndarray, size: int, coins: bool) -> float:
    """The mean factor by which the clip shrinks a step with a rare success in it, over that of any step."""
    rng, count = np.random.default_rng(0), len(ways)
    ways = ways if coins else [(np.ones(1), (chances @ credits)[None]) for chances, credits in ways]
    gradients = np.vstack([credits @ sketch for (_, credits), sketch in zip(ways, sketches, strict=True)])
    firsts = np.cumsum([0, *(len(chances) for chances, _ in ways)])
    bounds = np.concatenate([chances for chances, _ in ways]).cumsum()  # an episode's span one unit
    usual, with_rare = [], []
    for _ in range(DRAWS):
        drawn = np.searchsorted(bounds, count * rng.random(size)).clip(max=len(bounds) - 1)
        others = gradients[drawn[1:]].sum(axis=0)
        usual.append(1 / np.linalg.norm(others + gradients[drawn[0]]))
        with_rare.append(1 / np.linalg.norm(others + gradients[firsts[rng.choice(np.flatnonzero(rare))]]))
    return float(np.mean(with_rare) / np.mean(usual))
