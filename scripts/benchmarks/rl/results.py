"""The comparison's tables and its plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from ...report.findings import Sheet
from .run import Result, Run

_TOKENS, _SECONDS, _REWARD = range(3)


@dataclass(frozen=True)
class Trained:
    run: Run
    starts: Sequence[Result]
    results: Sequence[Result]
    """Both have one for each seed."""

    @property
    def curves(self) -> np.ndarray:
        """`[seeds, points, (tokens, seconds, reward)]`."""
        points = (
            start.points + result.points for start, result in zip(self.starts, self.results, strict=True)
        )
        return np.array([[(each.tokens, each.seconds, each.reward) for each in row] for row in points])


def cost_to_reach(curves: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """Tokens and seconds until the mean curve first meets the plain final reward, over the plain arm's."""
    goal = plain[:, -1, _REWARD].mean()

    def cost(curve: np.ndarray) -> np.ndarray:
        reached = np.flatnonzero(curve[:, _REWARD] >= goal - 1e-12)
        if not len(reached) or not reached[0]:  # never, or the plain arm learnt nothing
            return np.full(2, math.nan if len(reached) else math.inf)
        before, after = curve[reached[0] - 1 : reached[0] + 1]
        return (before + (goal - before[_REWARD]) / (after[_REWARD] - before[_REWARD]) * (after - before))[:2]

    return cost(curves.mean(axis=0)) / cost(plain.mean(axis=0))


def rewards_sheet(arms: Mapping[str, Trained]) -> Sheet:
    """The first arm is the plain one."""
    (name, plain), rows = next(iter(arms.items())), []
    for arm, trained in arms.items():
        curves = trained.curves
        finals, shares = curves[:, -1, _REWARD], cost_to_reach(curves, plain.curves)
        error = f" ± {finals.std(ddof=1) / len(finals) ** 0.5:.3f}" if len(finals) > 1 else ""
        reached = (
            "never" if math.isinf(each) else "" if math.isnan(each) else f"{each:.0%}" for each in shares
        )
        tokens = f"{curves[:, -1, _TOKENS].mean() / 1000:,.0f}k"
        rows.append([arm, trained.run.tuned(), f"{finals.mean():.3f}{error}", tokens, *reached])
    note = (
        f"Rewards are from ungated episodes, with the standard error over {len(plain.results)} seed(s), and "
        f"start at {plain.curves[:, 0, _REWARD].mean():.3f}. The last two columns are the shares of {name}'s "
        "tokens and time that an arm needs for its final reward, and are empty if it learnt nothing."
    )
    return Sheet(
        f"Against {name}", ["Arm", "Settings", "Final reward", "Generated", "Tokens", "Time"], rows, note
    )


def profile_sheet(arms: Mapping[str, Trained]) -> Sheet:
    rows, parts = [], ("collecting", "learning", "sending weights")
    for arm, trained in arms.items():
        results = trained.results
        seconds = np.mean([[each.seconds[part] for part in parts] for each in results], axis=0)
        episodes, recall = (
            np.mean([each.metrics[f"total/{key}"] or math.nan for each in results])
            for key in ("episodes", "recall_estimated")
        )
        learnt = np.mean([each.learnt_tokens for each in results]) / episodes
        shares = (f"{each:.0%}" for each in seconds / seconds.sum())
        rows.append([arm, f"{episodes:,.0f}", *shares, f"{learnt:.0f}", f"{recall:.3f}"])
    header = ["Arm", "Episodes", *map(str.capitalize, parts), "Learner's tokens", "Recall"]
    note = "Collecting includes the gate. The learner's tokens are for each episode. The recall is estimated."
    return Sheet("Where the time went", header, rows, note)


def plot(panels: Sequence[Mapping[str, Trained]]) -> Figure:
    figure = Figure((10, 3.8 * len(panels)), layout="constrained")
    for arms, pair in zip(panels, figure.subplots(len(panels), 2, sharey="row", squeeze=False), strict=True):
        for column, (axes, label) in enumerate(zip(pair, ("Generated tokens", "Seconds"), strict=True)):
            for arm, trained in arms.items():
                spent, rewards = trained.curves[..., column].mean(axis=0), trained.curves[..., _REWARD]
                mean, error = rewards.mean(axis=0), rewards.std(axis=0) / max(1, len(rewards) - 1) ** 0.5
                [line] = axes.plot(spent, mean, marker="o", markersize=3, label=arm)
                axes.fill_between(spent, mean - error, mean + error, color=line.get_color(), alpha=0.12, lw=0)
            axes.set_xlabel(label)
            axes.ticklabel_format(axis="x", scilimits=(-3, 4))
        pair[0].set_ylabel("Reward of ungated episodes")
        pair[1].legend(frameon=False)
    return figure
