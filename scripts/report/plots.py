"""An evaluation's plots, as PNG."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...calibration.evaluation import LABELS, TARGETS, Evaluation

_RULE_STYLES = {
    "expected": ("#0072b2", "o-"),
    "certified": ("#56b4e9", "o-"),
    "paper": ("#d55e00", "s-"),
    "token_cap": ("#e69f00", "P--"),
    "turn_cap": ("#555555", "^--"),
    "repeated_action": ("#cc79a7", "v--"),
    "error_count": ("#009e73", "D--"),
}
_SCORER_COLOURS = {
    "probe": "#e69f00",
    "behaviour": "#009e73",
    "both": "#0072b2",
    "combined": "#000000",
    "stack": "#d55e00",
    "auditor": "#cc79a7",
    "judge": "#cc79a7",
}


def draw_plots(evaluation: Evaluation) -> dict[str, bytes]:
    return {"saving": png(saving_plot(evaluation)), "auc": png(auc_plot(evaluation))}


def png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    sink = io.BytesIO()
    figure.savefig(sink, format="png", dpi=130)
    return sink.getvalue()


def saving_plot(evaluation: Evaluation) -> Figure:
    figure, rows = Figure((10, 4), layout="constrained"), evaluation.summary()
    scorers = [name for name in _SCORER_COLOURS if name in set(rows["scorer"])]
    rules, *others = figure.subplots(1, 1 + (len(scorers) > 1), sharey=True, squeeze=False)[0]
    draw_rules(rules, evaluation)
    rules.set(title="By rule", ylabel=f"{evaluation.cost.capitalize()} tokens saved")
    rules.legend(frameon=False, fontsize="small", ncols=2)
    for axes in others:
        for name in scorers:
            curve = rows[(rows["scorer"] == name) & (rows["rule"] == "expected")]
            axes.plot(curve["recall"], curve["saved"], "o-", color=_SCORER_COLOURS[name], label=name, ms=4)
        axes.set(title="By scorer (method: expected)", xlabel=rules.get_xlabel(), xlim=rules.get_xlim())
        axes.legend(frameon=False, fontsize="small")
    return figure


def draw_rules(axes: Any, evaluation: Evaluation) -> None:
    """Each point is one target's mean over the splits; the band is one standard deviation."""
    rows = evaluation.summary()
    rows = rows[rows["scorer"].isin([evaluation.default_scorer, ""])]
    for rule, (colour, style) in _RULE_STYLES.items():
        if len(curve := rows[rows["rule"] == rule]):
            [line] = axes.plot(curve["recall"], curve["saved"], style, color=colour, label=LABELS[rule], ms=4)
            if rule == "expected":
                line.set_zorder(3)
                low, high = curve["saved"] - curve["saved_sd"], curve["saved"] + curve["saved_sd"]
                axes.fill_between(curve["recall"], low, high, color=colour, alpha=0.12, linewidth=0)
    oracle = np.mean(evaluation.result("", "oracle", TARGETS[0]).saved)
    axes.axhline(oracle, color="black", linestyle=":", linewidth=1, label=LABELS["oracle"])
    axes.set(xlabel="Held-out recall", xlim=(0.79, 1.005))
    axes.set_ylim(bottom=min(0, rows["saved"].min()))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def auc_plot(evaluation: Evaluation) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    names = list(dict.fromkeys(auc.scorer for auc in evaluation.aucs))
    names = [
        name for name in names if name != "default" or "behaviour" not in names
    ]  # else it is one of them
    layers = [name for name in names if name.startswith("layer ")]
    alive = {auc.round: auc.alive for auc in evaluation.aucs}
    panels = figure.subplots(1, 2, sharey=True)
    for axes, field, title in zip(
        panels, ("pooled", "within_task"), ("Pooled", "Within a task"), strict=True
    ):
        axes.bar(list(alive), list(alive.values()), color="0.92", label="share still playing")
        axes.axhline(0.5, color="0.5", linewidth=1)
        for name in names:
            values = np.array([getattr(auc, field) for auc in evaluation.aucs if auc.scorer == name], float)
            if name in layers:
                shade = str(0.7 - 0.7 * layers.index(name) / len(layers))
                axes.plot(list(alive), values, ":", color=shade, label=name)
            else:
                axes.plot(list(alive), values, "o-", color=_SCORER_COLOURS.get(name), label=name, ms=4)
        if all(getattr(auc, field) is None for auc in evaluation.aucs):
            note = "No held-out task has both\na failure and a success"
            axes.text(0.5, 0.75, note, ha="center", transform=axes.transAxes)
        axes.set(title=title, xlabel="After round", ylim=(0, 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    panels[0].set_ylabel("AUC")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
