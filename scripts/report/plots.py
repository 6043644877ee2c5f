"""Draws an evaluation's plots, as PNG. Each panel is narrow enough to be read on a phone."""

import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator, PercentFormatter
from matplotlib.transforms import offset_copy

from ...calibration.evaluation import LABELS, NO_SCORER, SIMPLE_STOPS, TARGETS, Evaluation
from .words import counted, rule_terms, scorer_label, scorer_terms

_RULE_STYLES = {
    "expected": ("#0072b2", "o-"),
    "certified": ("#56b4e9", "o-"),
    "paper": ("#d55e00", "s-"),
    "token_cap": ("#e69f00", "P--"),
    "turn_cap": ("#555555", "^--"),
    "repeated_action": ("#cc79a7", "v--"),
    "error_count": ("#009e73", "D--"),
}
_SCORER_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#000000", "#882255", "#56b4e9")


@dataclass(frozen=True)
class Panel:
    title: str
    draw: Callable[[Any], None]
    """It draws on the axes that it is given."""
    caption: str
    terms: dict[str, str]
    """What its legend means."""


def draw_plots(evaluation: Evaluation) -> dict[str, bytes]:
    """Draw the plots for the files, which have their panels side by side."""
    return {
        "saving": png(figure_of(saving_panels(evaluation))),
        "auc": png(figure_of(auc_panels(evaluation))),
    }


def png(figure: Figure, dpi: int = 130) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    sink = io.BytesIO()
    figure.savefig(sink, format="png", dpi=dpi)
    return sink.getvalue()


def figure_of(panels: Sequence[Panel]) -> Figure:
    """Each legend is under its panel, where it hides no line."""
    figure = Figure(layout="constrained")
    [row] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    longest = 0
    for panel, axes in zip(panels, row, strict=True):
        panel.draw(axes)
        axes.set_title(panel.title)
        below = offset_copy(axes.transAxes, figure, y=-32, units="points")
        legend = axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.44, 0),
            bbox_transform=below,
            ncols=2,
            frameon=False,
            columnspacing=1,
            handletextpad=0.5,
        )
        longest = max(longest, len(legend.get_texts()))
    figure.set_size_inches(4.5 * len(panels), 3.6 + 0.11 * longest)
    return figure


def saving_panels(evaluation: Evaluation) -> list[Panel]:
    caption = (
        f"Each line shows how many of the {counted(evaluation)} a rule saves, against its recall: the share "
        "of would-be successes that it keeps. Higher and further right is better. Each point is one recall "
        "target, averaged over the splits. The shaded band is one standard deviation around doomcut's "
        "default."
    )
    terms = rule_terms(evaluation, [*_rules(evaluation), "oracle"])
    panels = [Panel("Saving against recall, by rule", partial(draw_rules, evaluation), caption, terms)]
    scorers = list(dict.fromkeys(each.scorer for each in evaluation.results if each.scorer != NO_SCORER))
    if len(scorers) > 1:
        caption = (
            "A scorer is the model that predicts failure. This is doomcut's default rule with each scorer in "
            "turn, on the same axes as above. Where the lines coincide, the choice makes no difference."
        )
        draw = partial(_draw_scorers, evaluation, scorers)
        panels.append(Panel("Saving against recall, by scorer", draw, caption, scorer_terms(scorers)))
    return panels


def auc_panels(evaluation: Evaluation) -> list[Panel]:
    scorers = list(dict.fromkeys(auc.scorer for auc in evaluation.aucs))
    across = (
        "A scorer is the model that predicts failure. Its AUC is the chance that it rates a failure as more "
        "doomed than a success, among the held-out episodes that go on after that turn. 1 is perfect, and "
        "0.5 is guessing. The bars are the share of episodes that go on. A line stops where no failure or "
        "no success is left."
    )
    within = (
        "The same, but only episodes of one task are compared. A scorer that only recognises hard tasks has "
        "0.5 here. Higher values mean that it also sees an episode go wrong."
    )
    if all(auc.within_task is None for auc in evaluation.aucs):
        within += " Here there is no line, as no task had both a failure and a success among those tested."
    draw = partial(_draw_aucs, evaluation, scorers)
    return [
        Panel("Telling failures apart, across tasks", partial(draw, "pooled"), across, scorer_terms(scorers)),
        Panel("Telling failures apart, within a task", partial(draw, "within_task"), within, {}),
    ]


def _rules(evaluation: Evaluation) -> list[str]:
    return [rule for rule in _RULE_STYLES if any(each.rule == rule for each in evaluation.results)]


def _curve(evaluation: Evaluation, scorer: str, rule: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the mean recall, the mean saving and its standard deviation, at each target."""
    results = evaluation.curve(scorer, rule)
    saved = np.array([each.saved for each in results])
    return np.mean([each.recall for each in results], axis=1), saved.mean(axis=1), saved.std(axis=1)


def draw_rules(evaluation: Evaluation, axes: Any) -> None:
    for rule in _rules(evaluation):
        colour, style = _RULE_STYLES[rule]
        scorer = NO_SCORER if rule in SIMPLE_STOPS else evaluation.default_scorer
        recall, saved, spread = _curve(evaluation, scorer, rule)
        [line] = axes.plot(recall, saved, style, color=colour, label=LABELS[rule], ms=4)
        if rule == "expected":
            line.set_zorder(3)
            axes.fill_between(recall, saved - spread, saved + spread, color=colour, alpha=0.12, linewidth=0)
    oracle = np.mean(evaluation.result(NO_SCORER, "oracle", TARGETS[0]).saved)
    axes.axhline(oracle, color="black", linestyle=":", linewidth=1, label=LABELS["oracle"])
    _saving_axes(evaluation, axes)


def _draw_scorers(evaluation: Evaluation, scorers: list[str], axes: Any) -> None:
    for name, colour in zip(scorers, cycle(_SCORER_COLOURS)):
        recall, saved, _ = _curve(evaluation, name, "expected")
        axes.plot(recall, saved, "o-", color=colour, label=scorer_label(name), ms=4)
    _saving_axes(evaluation, axes)


def _saving_axes(evaluation: Evaluation, axes: Any) -> None:
    saved = [float(np.mean(each.saved)) for each in evaluation.results]
    axes.set(
        xlabel="Recall on held-out episodes",
        ylabel=textwrap.fill(f"{counted(evaluation).capitalize()} saved", 28),
        xlim=(0.79, 1.005),
        ylim=(min(0, min(saved)), min(1, 1.1 * max(0.05, max(saved)))),
    )
    axes.xaxis.set_major_locator(MultipleLocator(0.05))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_aucs(evaluation: Evaluation, scorers: list[str], field: str, axes: Any) -> None:
    layers = [name for name in scorers if name.startswith("layer ")]
    alive = {auc.round: auc.alive for auc in evaluation.aucs}
    axes.bar(list(alive), list(alive.values()), color="0.88", label="share still running")
    axes.axhline(0.5, color="0.5", linewidth=1)
    for name, colour in zip(scorers, cycle(_SCORER_COLOURS)):
        values = np.array([getattr(auc, field) for auc in evaluation.aucs if auc.scorer == name], float)
        style = "o-"
        if name in layers:
            style = ".:"
            colour = str(0.7 - 0.7 * layers.index(name) / len(layers))  # Deeper layers are a darker grey.
        axes.plot(list(alive), values, style, color=colour, label=scorer_label(name), ms=4)
    if all(getattr(auc, field) is None for auc in evaluation.aucs):
        note = "No failure and success to compare"
        axes.text(0.5, 0.75, note, ha="center", transform=axes.transAxes)
    axes.set(xlabel="After turn", ylabel="AUC", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
