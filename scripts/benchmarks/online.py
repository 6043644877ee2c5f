"""A simulation of the online controller against a frozen threshold, while the score drifts or flips."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import numpy as np
import typer
from scipy.special import ndtri

from ...calibration.methods.online import Controller, Guarantee, steered_threshold
from ..commands.tables import print_sheet
from ..report.findings import Sheet

Change = Literal["none", "drift", "flip"]
SUCCESS_RATE, SEPARATION, RECALL, AUDITS = 0.3, 1.5, 0.9, 0.1
RECENT = 500


@dataclass(frozen=True)
class Trial:
    worst_recall: float
    """The lowest true cumulative recall after any batch."""
    recall: float
    aborts: np.ndarray
    """`[episodes]`. Each abort saves the same."""


def episodes_of(seed: int, count: int, change: Change) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Outcomes, scores and audit coins. Under `drift`, the successes come to score as the failures do."""
    rng = np.random.default_rng(seed)
    success, progress = rng.random(count) < SUCCESS_RATE, np.arange(count) / count
    scores = rng.normal(size=count) + SEPARATION * ~success
    if change == "drift":
        scores += SEPARATION * success * progress
    elif change == "flip":
        scores = np.where(progress < 0.5, scores, SEPARATION - scores)
    return success, scores, rng.random(count)


def frozen(seed: int, count: int, batch: int, change: Change) -> Trial:
    """It is given the true threshold of the unchanged scores from the start, for nothing."""
    success, scores, coins = episodes_of(seed, count, change)
    return _trial(success, (scores > ndtri(RECALL)) & (coins >= AUDITS), batch)


def steered(seed: int, count: int, batch: int, change: Change, guarantee: Guarantee = "anytime") -> Trial:
    success, scores, coins = episodes_of(seed, count, change)
    controller = Controller(recall=RECALL, audit_probability=AUDITS, guarantee=guarantee)
    aborts, peaks = np.zeros(count, dtype=bool), np.zeros((0, 2))
    for start in range(0, count, batch):
        rows = slice(start, start + batch)
        grant = controller.grant(len(won := success[rows]))
        flagged = scores[rows] > steered_threshold(peaks, grant.flag_share)
        unlucky = flagged & (coins[rows] >= grant.audit_probability)
        tossed = flagged & (unlucky.cumsum() - unlucky < grant.aborts)
        aborts[rows] = tossed & unlucky
        seen = won & ~aborts[rows]
        counts = (int(mask.sum()) for mask in (seen, flagged, aborts[rows], seen & tossed))
        controller.settle(grant, *counts)
        weights = np.where(tossed, 1 / grant.audit_probability, 1)
        peaks = np.vstack([peaks, np.column_stack([scores[rows], weights])[seen]])[-RECENT:]
    return _trial(success, aborts, batch)


def _trial(success: np.ndarray, aborts: np.ndarray, batch: int) -> Trial:
    recalls = 1 - (success & aborts).cumsum() / np.maximum(1, success.cumsum())
    return Trial(float(min(recalls[batch - 1 :: batch].min(), recalls[-1])), float(recalls[-1]), aborts)


def warm_up(ours: np.ndarray, theirs: np.ndarray, share: float, span: int = 2048) -> float:
    """The episodes until the mean rate of aborts, over `span` episodes, first reaches a share of theirs."""
    rates = np.convolve(ours, np.ones(span) / span, "valid")
    reached = (rates >= share * theirs.mean()).nonzero()[0]
    return reached[0] + span / 2 if len(reached) else math.inf


def main(
    runs: Annotated[int, typer.Option(help="Seeds for each row.")] = 100,
    episodes: Annotated[int, typer.Option(help="In each run.")] = 100_000,
) -> None:
    rows, notes = [], []
    for batch in (16, 1024):
        for change in get_args(Change):
            theirs = [frozen(seed, episodes, batch, change) for seed in range(runs)]
            their_aborts = np.mean([trial.aborts for trial in theirs], axis=0)
            rules = {"frozen": theirs} | {
                name: [steered(seed, episodes, batch, change, name) for seed in range(runs)]
                for name in get_args(Guarantee)
            }
            for name, trials in rules.items():
                aborts = np.mean([trial.aborts for trial in trials], axis=0)
                rows.append(
                    [
                        f"{batch:,}",
                        change,
                        name,
                        f"{np.mean([trial.worst_recall < RECALL for trial in trials]):.0%}",
                        f"{np.mean([trial.recall < RECALL for trial in trials]):.0%}",
                        f"{np.mean([trial.recall for trial in trials]):.3f}",
                        f"{aborts.sum() / their_aborts.sum():.1%}",
                    ]
                )
                if (change, name) == ("none", "anytime"):
                    first = np.median([trial.aborts.argmax() for trial in trials])
                    half, most = (warm_up(aborts, their_aborts, share) for share in (0.5, 0.75))
                    notes.append(
                        f"With {batch:,} at a time, the first abort is at episode {first:,.0f}; aborts reach "
                        f"half the frozen rate at {half:,.0f}, and three quarters at {most:,.0f}."
                    )
    header = ["Batch", "Change", "Rule", "Ever under", "Ends under", "Recall", "Saving / frozen"]
    print_sheet(Sheet(f"Simulated: {runs} runs of {episodes:,} episodes", header, rows, " ".join(notes)))


if __name__ == "__main__":
    typer.run(main)
