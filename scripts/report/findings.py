"""Makes an evaluation's tables, as the text that both the terminal and the report show."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...calibration.evaluation import LABELS, NO_SCORER, TARGETS, Evaluation
from ...calibration.published import SCORER
from .words import RECALL, counted, rule_terms, scorer_label, scorer_terms


@dataclass(frozen=True)
class Sheet:
    """A table of text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    """How to read it."""
    terms: dict[str, str] = field(default_factory=dict)
    """What its labels mean."""


def basis(evaluation: Evaluation) -> str:
    test = 100 * evaluation.shares[2]
    tasks = "" if evaluation.notes else f" of {evaluation.units:,} independent tasks"
    times = "once" if evaluation.splits == 1 else f"{evaluation.splits} times"
    scope = {
        "new_tasks": "Whole tasks are held out, so the results are for new tasks",
        "pool": "The results are for a job that repeats these same tasks",
    }
    return (
        f"The {evaluation.episodes:,} episodes ({evaluation.successes:,} successes){tasks} were split at "
        f"random {times}: {100 - test:.3g}% to learn to predict failure and to set the threshold at which an "
        f"episode is aborted (stopped early), and {test:.3g}% held out to test on. "
        f"{scope[evaluation.promise]} (--promise {evaluation.promise})."
    )


def results_sheet(
    evaluation: Evaluation,
    scorers: list[str],
    title: str = f"Every rule, at a recall target of {TARGETS[0]:.2f}",
    targets: Sequence[float] = TARGETS[:1],
) -> Sheet:
    """Tabulate every rule under these scorers, which may include `NO_SCORER`."""
    shown = dict.fromkeys((each.scorer, each.rule) for each in evaluation.results if each.scorer in scorers)
    named = [scorer for scorer, _ in shown if scorer not in (NO_SCORER, evaluation.default_scorer)]
    columns = {
        "Target": "{target:.2f}",
        "Saved": "{saved:.1%} ± {saved_sd:.1%}",
        "Recall": "{recall:.3f} ± {recall_sd:.3f}",
        "Saved at target": "{saved_at_target:.1%}",
    }
    if len(targets) == 1:
        del columns["Target"]
    rows = []
    for scorer, rule in shown:
        label = f"{scorer_label(scorer)}: {LABELS[rule]}" if scorer in named else LABELS[rule]
        for target in targets:
            figures = evaluation.figures(evaluation.result(scorer, rule, target))
            rows.append([label] + [form.format_map(figures) for form in columns.values()])
    note = (
        f"{RECALL}. Saved is the share of {counted(evaluation)} that aborts avoid on held-out episodes. "
        "± is the standard deviation over the splits. Rules overshoot the target by different amounts, so "
        "compare them by the last column: the saving, interpolated to a recall of exactly the target."
    )
    if any(any(result.overhead) for result in evaluation.results if result.scorer in scorers):
        note += " The judge's savings are net of its compute, estimated from its tokens and its size."
    terms = scorer_terms(named) | rule_terms(evaluation, [rule for _, rule in shown])
    return Sheet(title, ["Rule", *columns], rows, note, terms)


def counts_sheet(evaluation: Evaluation, targets: Sequence[float] = (0.90, 0.95)) -> Sheet:
    """Set our count of the saving beside the published one."""
    columns = {
        "Target": "{target:.2f}",
        "Saved, ours": "{saved:.1%}",
        "Saved, theirs": "{saved_as_published:.1%}",
        "Recall": "{recall:.3f}",
    }
    counted_twice = [each for each in evaluation.results + evaluation.published if each.saved_as_published]
    rows = []
    for scorer, rule in dict.fromkeys((each.scorer, each.rule) for each in counted_twice):
        if scorer in (evaluation.default_scorer, NO_SCORER, SCORER):
            label = f"{LABELS[rule]}, as published" if scorer == SCORER else LABELS[rule]
            for target in targets:
                figures = evaluation.figures(evaluation.result(scorer, rule, target))
                rows.append([label] + [form.format_map(figures) for form in columns.values()])
    note = (
        "Use this table only to compare with the paper of Ruan et al. Both savings are of the same aborts. "
        "Theirs also counts the environment's answers, and counts as saved the turn that was just scored."
    )
    if evaluation.published:
        note += ' Rows marked "as published" also use their scorer, their splits and their search.'
    return Sheet("The saving as Ruan et al. count it", ["Rule", *columns], rows, note)


def auc_sheet(evaluation: Evaluation) -> Sheet:
    """Give a row to each scorer and turn, since columns for ten turns would not fit."""
    rows = [
        [
            scorer_label(auc.scorer),
            str(auc.round),
            f"{auc.alive:.0%}",
            _number(auc.pooled),
            _number(auc.within_task),
        ]
        for auc in evaluation.aucs
        if auc.pooled is not None
    ]
    return Sheet(
        "The AUC of each scorer after each turn",
        ["Scorer", "After turn", "Still running", "AUC across tasks", "AUC within a task"],
        rows,
        "These are the points of the two plots above. n/a: no task had both a failure and a success.",
    )


def difficulty_sheet(evaluation: Evaluation, rules: list[str]) -> Sheet:
    rows = []
    for band in evaluation.bands:
        recalls = [_number(band.recall[rule]) for rule in rules]
        rows.append([band_label(evaluation, band.name), f"{band.successes:,}", *recalls])
    note = (
        "The target covers all successes together, so a rule can meet it and still lose many of one kind. "
        "Each cell is the share of that kind that the rule kept."
    )
    if any("tasks" in band.name for band in evaluation.bands):
        note += " Each success is in two rows: by how often its task's other episodes succeed, and by length."
    header = ["Kind", "Successes"] + [LABELS[rule].replace(", ", ",\n") for rule in rules]
    return Sheet(f"Recall by kind of success, at a target of {TARGETS[0]:.2f}", header, rows, note)


def band_label(evaluation: Evaluation, name: str) -> str:
    """The stored name says tokens even where characters were counted."""
    name = name.replace("middling successes", "medium-length successes").replace("middling", "medium")
    return name.replace("tokens", "chars") if evaluation.unit == "characters" else name


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
