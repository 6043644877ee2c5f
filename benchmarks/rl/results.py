"""The comparison's tables and its plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from ..sheets import Sheet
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


def cost_range(curves: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """`[2, (tokens, seconds)]`: the 10th and 90th percentiles of `cost_to_reach`, over resampled seeds."""
    draws = np.random.default_rng(0).integers(len(plain), size=(1000, len(plain)))
    shares = np.array([cost_to_reach(curves[seeds], plain[seeds]) for seeds in draws])
    return np.quantile(np.nan_to_num(shares, nan=math.inf, posinf=math.inf), (0.1, 0.9), 0, method="nearest")


def _share(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:.0%}"


def _standard_error(values: np.ndarray) -> np.ndarray:
    """Of the mean over the seeds. With one seed it is 0."""
    return values.std(axis=0) / max(1, len(values) - 1) ** 0.5


def _with_error(values: np.ndarray) -> str:
    error = f" ± {_standard_error(values):.3f}" if len(values) > 1 else ""
    return f"{values.mean():+.3f}{error}"


def rewards_sheet(arms: Mapping[str, Trained], ours: str) -> Sheet:
    """The first arm is the plain one."""
    (name, plain), rows = next(iter(arms.items())), []
    for arm, trained in arms.items():
        curves, ranged = trained.curves, arm != name and len(trained.results) > 1
        finals, tokens = curves[:, -1, _REWARD], f"{curves[:, -1, _TOKENS].mean() / 1000:,.0f}k"
        lead = _with_error(arms[ours].curves[:, -1, _REWARD] - finals) if arm != ours else ""
        shares = zip(cost_to_reach(curves, plain.curves), *cost_range(curves, plain.curves), strict=True)
        reached = (
            "" if math.isnan(share) else _share(share) + f" ({_share(low)} to {_share(high)})" * ranged
            for share, low, high in shares
        )
        rows.append([arm, trained.run.tuned(), f"{finals.mean():.3f}", lead, tokens, *reached])
    note = (
        f"Rewards are from ungated episodes, over {len(plain.results)} seed(s), and start at "
        f"{plain.curves[:, 0, _REWARD].mean():.3f}. The lead is that of {ours} on the same seeds, with its "
        f"standard error. The last two columns are the shares of {name}'s tokens and time that an arm needs "
        "for its final reward, with 80% intervals, and are empty if it learnt nothing."
    )
    header = ["Arm", "Settings", "Final reward", "Lead", "Generated", "Tokens", "Time"]
    return Sheet(f"Against {name}", header, rows, note)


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
                # A seed's validations share their prompts, whose luck is already in the starting reward.
                mean, error = rewards.mean(axis=0), _standard_error(rewards - rewards[:, :1])
                [line] = axes.plot(spent, mean, marker="o", markersize=3, label=arm)
                axes.fill_between(spent, mean - error, mean + error, color=line.get_color(), alpha=0.12, lw=0)
            axes.set_xlabel(label)
            axes.ticklabel_format(axis="x", scilimits=(-3, 4))
        pair[0].set_ylabel("Reward of ungated episodes")
        pair[1].legend(frameon=False)
    return figure
