"""A simulation of the online gate against a frozen one, while the score that both read drifts or flips."""

import itertools
from typing import Annotated, Any, Literal, NamedTuple, get_args

import numpy as np
import typer
from scipy.special import ndtri

from doomcut.calibration import Cascade
from doomcut.calibration.methods.paper import RoundRule
from doomcut.rollout.gating import Gate

from .sheets import Sheet, print_sheet

Change = Literal["none", "drift", "flip"]
SUCCESS_RATE, SEPARATION, RECALL = 0.3, 1.5, 0.9


class Trial(NamedTuple):
    worst_recall: float
    """The lowest true cumulative recall after any episode."""
    recall: float
    aborts: np.ndarray
    """`[episodes]`. Each abort saves the same."""


def trial(seed: int, count: int, at_once: int, change: Change, rule: str, **settings: Any) -> Trial:
    """`rule` is a guarantee, or `frozen`, which is given the first scores' true threshold for nothing."""
    rng, progress = np.random.default_rng(seed), np.arange(count) / count
    success = rng.random(count) < SUCCESS_RATE
    scores = rng.normal(size=count) + SEPARATION * ~success
    if change == "drift":  # the successes come to score as the failures do
        scores += SEPARATION * success * progress
    elif change == "flip":
        scores = np.where(progress < 0.5, scores, SEPARATION - scores)
    if rule == "frozen":
        limit = RoundRule(thresholds=(ndtri(RECALL),))
        gate = Gate.load(Cascade(method="paper", promise="pool", recall=RECALL, rule=limit), seed=seed)
    else:
        gate = Gate(RECALL, guarantee=rule, seed=seed, **settings)
    aborts = np.zeros(count, dtype=bool)
    for first in range(0, count, at_once):
        sessions = {index: gate.start(str(index)) for index in range(first, min(count, first + at_once))}
        for index, session in sessions.items():
            aborts[index] = session.check("a turn", score=scores[index]).stop
        for index, session in sessions.items():
            session.finish(success[index], None if aborts[index] else "a turn, and the last")
    recalls = 1 - (success & aborts).cumsum() / np.maximum(1, success.cumsum())
    return Trial(float(recalls.min()), float(recalls[-1]), aborts)


def main(
    runs: Annotated[int, typer.Option(help="Seeds for each row.")] = 10,
    episodes: Annotated[int, typer.Option(help="In each run.")] = 20_000,
) -> None:
    rows, frozen = [], 0
    for at_once, change, rule in itertools.product(
        (16, 1024), get_args(Change), ("frozen", "anytime", "expected")
    ):
        trials = (trial(seed, episodes, at_once, change, rule) for seed in range(runs))
        worst, recall, aborts = map(np.array, zip(*trials, strict=True))
        frozen = aborts.sum() if rule == "frozen" else frozen
        under = (f"{(each < RECALL).sum()}" for each in (worst, recall))
        saving, first = f"{aborts.sum() / frozen:.0%}", f"{np.median(aborts.argmax(axis=1)):,.0f}"
        rows.append([f"{at_once:,}", change, rule, *under, f"{recall.mean():.3f}", saving, first])
    header = [
        "At once",
        "Change",
        "Rule",
        "Ever under",
        "Ends under",
        "Recall",
        "Saving / frozen",
        "First abort",
    ]
    print_sheet(Sheet(f"Simulated: {runs} runs of {episodes:,} episodes", header, rows))
