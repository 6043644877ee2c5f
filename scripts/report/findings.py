"""An evaluation's tables, as the text that both the terminal and the report show."""

from dataclasses import dataclass

from ...calibration.evaluation import LABELS, TARGETS, Evaluation
from ...calibration.published import SCORER

_COUNTED_AT = (0.90, 0.95)


@dataclass(frozen=True)
class Sheet:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def markdown(self) -> str:
        """For cells of our own making: nothing is escaped."""
        rows = [self.header, ["---", *["--:"] * (len(self.header) - 1)], *self.rows]
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        return f"## {self.title}\n\n{table}\n{self.note}\n"


def basis(evaluation: Evaluation) -> str:
    fit, calibrate, test = evaluation.shares
    return (
        f"{evaluation.episodes:,} episodes ({evaluation.successes:,} successes) of {evaluation.units:,} "
        f"tasks or units, split {evaluation.splits} times: {fit:.0%} to fit, {calibrate:.0%} to calibrate, "
        f"{test:.0%} to test. Promise: {evaluation.promise}. ± is the standard deviation over the splits."
    )


def results_sheet(evaluation: Evaluation, scorers: list[str], title: str) -> Sheet:
    """The empty name stands for the rules that read no score."""
    summary, rows = evaluation.summary().set_index(["scorer", "rule", "target"]), []
    for scorer, rule in dict.fromkeys((result.scorer, result.rule) for result in evaluation.results):
        if scorer in scorers:
            cells = (summary.loc[scorer, rule, target] for target in TARGETS)
            form = "{saved:.1%} ± {saved_sd:.1%}\n{recall:.3f} ± {recall_sd:.3f}\n[{saved_at_target:.1%}]"
            named = scorer and scorer != evaluation.default_scorer
            label = f"{scorer}: {LABELS[rule]}" if named else LABELS[rule]
            rows.append([label, *(form.format(**cell) for cell in cells)])
    note = (
        f"Each cell: the {evaluation.cost} tokens saved, the recall, and [the saving where the rule's mean "
        "recall is exactly the target]. The oracle stops every failure after its first round."
    )
    if any(any(result.overhead) for result in evaluation.results if result.scorer in scorers):
        note += " The judge's savings are net of its compute, estimated from its tokens and its size."
    return Sheet(title, ["Target", *(f"{target:.2f}" for target in TARGETS)], rows, note)


def counts_sheet(evaluation: Evaluation) -> Sheet:
    """Our count beside the published one."""
    summary, rows = evaluation.summary().set_index(["scorer", "rule", "target"]), []
    counted = [each for each in (*evaluation.results, *evaluation.published) if each.saved_as_published]
    for scorer, rule in dict.fromkeys((result.scorer, result.rule) for result in counted):
        if scorer in (evaluation.default_scorer, "", SCORER):
            form = "{saved:.1%}\n{saved_as_published:.1%}\n{recall:.3f}"
            label = f"{LABELS[rule]}, as published" if scorer == SCORER else LABELS[rule]
            rows.append([label, *(form.format(**summary.loc[scorer, rule, at]) for at in _COUNTED_AT)])
    note = (
        "Each cell: the saving by our count; by that of Ruan et al., which adds observations and the scored "
        "round; and the recall. Rows marked as published use their scorer, their splits and their count to "
        "search."
    )
    return Sheet("Both counts of the saving", ["Target", *(f"{at:.2f}" for at in _COUNTED_AT)], rows, note)


def auc_sheet(evaluation: Evaluation) -> Sheet:
    alive = {auc.round: auc.alive for auc in evaluation.aucs}
    rows = {"still playing": [f"{share:.0%}" for share in alive.values()]}
    for auc in evaluation.aucs:
        rows.setdefault(auc.scorer, []).append(f"{_number(auc.pooled)}\n{_number(auc.within_task)}")
    return Sheet(
        "AUC by round",
        ["After round", *map(str, alive)],
        [[name, *cells] for name, cells in rows.items()],
        "Each cell: pooled, and within a task. A score that only recognises hard tasks has 0.5 within them.",
    )


def difficulty_sheet(evaluation: Evaluation, rules: list[str] | None = None) -> Sheet:
    rules = rules or list(evaluation.bands[0].recall)
    return Sheet(
        f"Recall by difficulty, at a target of {TARGETS[0]:.2f}",
        ["", "Successes", *(LABELS[rule] for rule in rules)],
        [
            [band.name, f"{band.successes:,}", *(_number(band.recall[rule]) for rule in rules)]
            for band in evaluation.bands
        ],
        "The promise covers all successes together. A task's difficulty is judged by its other episodes.",
    )


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
