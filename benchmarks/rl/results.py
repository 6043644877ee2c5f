"""The comparison's tables and its plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from ..sheets import Sheet
from .run import PARTS, Result, Run

_TOKENS, _SECONDS, _REWARD = range(3)


@dataclass(frozen=True)
class Trained:
    run: Run
    starts: Sequence[Result]
    results: Sequence[Result]
    """Both have one for each seed."""

    @property
    def curves(self) -> np.ndarray:
        """`[seeds, points, (generated tokens, seconds, reward)]`."""
        curves = []
        for start, result in zip(self.starts, self.results, strict=True):
            curves.append(
                [(each.generated, each.seconds, each.reward) for each in start.points + result.points]
            )
        return np.array(curves)


def cost_to_reach(curves: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """Return the tokens and seconds that reach the plain arm's final reward, as shares of its own."""
    goal = plain[:, -1, _REWARD].mean()

    def cost(curve: np.ndarray) -> np.ndarray:
        reached = np.flatnonzero(curve[:, _REWARD] >= goal - 1e-12)
        if not len(reached):
            return np.full(2, math.inf)
        if reached[0] == 0:  # the plain arm learnt nothing
            return np.full(2, math.nan)
        before = curve[reached[0] - 1]
        change = curve[reached[0]] - before
        point = before + change * (goal - before[_REWARD]) / change[_REWARD]
        return point[[_TOKENS, _SECONDS]]

    return cost(curves.mean(axis=0)) / cost(plain.mean(axis=0))


def cost_range(curves: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """`[2, (tokens, seconds)]`: the 10th and 90th percentiles of `cost_to_reach`, over resampled seeds."""
    draws = np.random.default_rng(0).integers(len(plain), size=(1000, len(plain)))
    shares = np.array([cost_to_reach(curves[seeds], plain[seeds]) for seeds in draws])
    return np.quantile(np.nan_to_num(shares, nan=math.inf, posinf=math.inf), (0.1, 0.9), 0, method="nearest")


def rewards_at_equal_time(arms: Mapping[str, Trained]) -> dict[str, np.ndarray]:
    """Return each arm's reward on each seed, interpolated at the time when that seed's fastest arm ended."""
    ends = np.min([trained.curves[:, -1, _SECONDS] for trained in arms.values()], axis=0)
    rewards = {}
    for name, trained in arms.items():
        by_seed = zip(ends, trained.curves, strict=True)
        rewards[name] = np.array([np.interp(end, own[:, _SECONDS], own[:, _REWARD]) for end, own in by_seed])
    return rewards


def rewards_sheet(title: str, arms: Mapping[str, Trained], ours: str) -> Sheet:
    """The first arm is the plain one."""
    plain_name, plain = next(iter(arms.items()))
    at_equal_time = rewards_at_equal_time(arms)
    rows = []
    for name, trained in arms.items():
        ends = trained.curves[:, -1]
        rows.append(
            [
                name,
                trained.run.tuned(),
                " ".join(f"{reward:.3f}" for reward in ends[:, _REWARD]),
                f"{ends[:, _SECONDS].mean():.0f}",
                f"{at_equal_time[name].mean():.3f}",
                "" if name == ours else _with_error(at_equal_time[ours] - at_equal_time[name]),
                *_costs(trained, plain),
            ]
        )
    rewards = plain.curves[..., _REWARD]
    note = (
        f"Rewards are from ungated episodes, and start at {rewards[:, 0].mean():.3f}. The gain of "
        f"{plain_name} is {_with_error(rewards[:, -1] - rewards[:, 0])}. The lead is that of {ours} at "
        "equal time, on the same seeds, with its standard error. The last two columns are the shares of the "
        "plain arm's generated tokens and time that an arm needs for its final reward, with 80% intervals. "
        "They are empty if the plain arm learnt nothing."
    )
    header = ["Arm", "Settings", "Final rewards", "Seconds", "At equal time", "Lead", "Tokens", "Time"]
    return Sheet(f"{title}, against {plain_name}", header, rows, note)


def _costs(trained: Trained, plain: Trained) -> list[str]:
    shares = cost_to_reach(trained.curves, plain.curves)
    lows, highs = cost_range(trained.curves, plain.curves)
    cells = []
    for share, low, high in zip(shares, lows, highs, strict=True):
        if math.isnan(share):
            cells.append("")
        elif trained is plain or len(trained.results) == 1:
            cells.append(_share(share))
        else:
            cells.append(f"{_share(share)} ({_share(low)} to {_share(high)})")
    return cells


def _share(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:.0%}"


def _standard_error(values: np.ndarray) -> np.ndarray:
    """Return that of the mean over the seeds. With one seed it is 0."""
    return values.std(axis=0) / max(1, len(values) - 1) ** 0.5


def _with_error(values: np.ndarray) -> str:
    error = f" ± {_standard_error(values):.3f}" if len(values) > 1 else ""
    return f"{values.mean():+.3f}{error}"


def profile_sheet(title: str, arms: Mapping[str, Trained]) -> Sheet:
    rows = []
    for name, trained in arms.items():
        seconds = np.mean([[each.seconds[part] for part in PARTS] for each in trained.results], axis=0)
        rows.append(
            [
                name,
                f"{np.mean([each.steps for each in trained.results]):.0f}",
                f"{_mean_total(trained, 'episodes'):,.0f}",
                f"{_mean_total(trained, 'aborted'):,.0f}",
                f"{_mean_total(trained, 'groups_passed_over'):,.0f}",
                f"{_mean_total(trained, 'recall_estimated'):.3f}",
                *(f"{share:.0%}" for share in seconds / seconds.sum()),
            ]
        )
    header = [
        "Arm",
        "Steps",
        "Episodes",
        "Aborted",
        "Groups passed over",
        "Recall",
        *map(str.capitalize, PARTS),
    ]
    note = (
        "Collecting includes the gate and its refits. The recall is estimated, and ignores what a cap loses."
    )
    return Sheet(f"{title}: where the time went", header, rows, note)


def _mean_total(trained: Trained, key: str) -> float:
    return float(np.array([each.metrics[f"total/{key}"] for each in trained.results], float).mean())


def plot(panels: Sequence[tuple[str, Mapping[str, Trained]]]) -> Figure:
    """Draw reward against seconds, in a panel for each title and its arms."""
    figure = Figure((4.2 * len(panels), 3.6), layout="constrained")
    [row] = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, arms) in zip(row, panels, strict=True):
        for name, trained in arms.items():
            seconds = trained.curves[..., _SECONDS].mean(axis=0)
            rewards = trained.curves[..., _REWARD]
            mean = rewards.mean(axis=0)
            # A seed's validations share their prompts, whose luck is already in the starting reward.
            error = _standard_error(rewards - rewards[:, :1])
            [line] = axes.plot(seconds, mean, marker="o", markersize=3, label=name)
            axes.fill_between(seconds, mean - error, mean + error, color=line.get_color(), alpha=0.12, lw=0)
        axes.set_title(title)
        axes.set_xlabel("Seconds of training")
        axes.legend(frameon=False, fontsize="small")
    row[0].set_ylabel("Reward of ungated episodes")
    return figure
