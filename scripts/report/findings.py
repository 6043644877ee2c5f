"""An evaluation's tables, as the text that both the terminal and the report show."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...calibration.evaluation import LABELS, TARGETS, Evaluation
from ...calibration.published import SCORER
from .words import RECALL, counted, rule_terms, scorer_label, scorer_terms

_COUNTED_AT = (0.90, 0.95)


@dataclass(frozen=True)
class Sheet:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    """How to read it."""
    terms: dict[str, str] = field(default_factory=dict)
    """What its labels mean."""

    def markdown(self) -> str:
        """For cells of our own making: nothing is escaped."""
        rows = [self.header, ["---", *["--:"] * (len(self.header) - 1)], *self.rows]
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        return f"## {self.title}\n\n{table}\n{self.note}\n"


def basis(evaluation: Evaluation) -> str:
    fit, calibrate, test = (f"{100 * share:.3g}%" for share in evaluation.shares)
    tasks = "" if evaluation.notes else f" of {evaluation.units:,} independent tasks"
    times = "once" if evaluation.splits == 1 else f"{evaluation.splits} times"
    scope = {
        "new_tasks": "Whole tasks are held out, so the results are for new tasks",
        "pool": "The results are for a job that repeats these same tasks",
    }
    return (
        f"The {evaluation.episodes:,} episodes ({evaluation.successes:,} successes){tasks} were split at "
        f"random {times}: {fit} to learn to predict failure, {calibrate} to set the threshold at which an "
        f"episode is aborted (stopped early), and {test} held out to test on. {scope[evaluation.promise]} "
        f"(--promise {evaluation.promise})."
    )


def results_sheet(
    evaluation: Evaluation, scorers: list[str], title: str, targets: Sequence[float] = TARGETS[:1]
) -> Sheet:
    """The empty name stands for the rules that read no score. Several targets get a column."""
    summary, rows = evaluation.summary().set_index(["scorer", "rule", "target"]), []
    shown = dict.fromkeys((each.scorer, each.rule) for each in evaluation.results if each.scorer in scorers)
    named = [scorer for scorer, _ in shown if scorer not in ("", evaluation.default_scorer)]
    forms = "{saved:.1%} ± {saved_sd:.1%}", "{recall:.3f} ± {recall_sd:.3f}", "{saved_at_target:.1%}"
    several = len(targets) > 1
    for scorer, rule in shown:
        label = f"{scorer_label(scorer)}: {LABELS[rule]}" if scorer in named else LABELS[rule]
        for target in targets:
            cells = (form.format(**summary.loc[scorer, rule, target]) for form in forms)
            rows.append([label, *[f"{target:.2f}"] * several, *cells])
    note = (
        f"{RECALL}. Saved is the share of {counted(evaluation)} that aborts avoid on held-out episodes. "
        "± is the standard deviation over the splits. Rules overshoot the target by different amounts, so "
        "compare them by the last column: the saving, interpolated to a recall of exactly the target."
    )
    if any(any(result.overhead) for result in evaluation.results if result.scorer in scorers):
        note += " The judge's savings are net of its compute, estimated from its tokens and its size."
    header = ["Rule", *["Target"] * several, "Saved", "Recall", "Saved at target"]
    return Sheet(
        title, header, rows, note, scorer_terms(named) | rule_terms(evaluation, (r for _, r in shown))
    )


def counts_sheet(evaluation: Evaluation, targets: Sequence[float] = _COUNTED_AT) -> Sheet:
    """Our count beside the published one."""
    summary, rows = evaluation.summary().set_index(["scorer", "rule", "target"]), []
    both = [each for each in (*evaluation.results, *evaluation.published) if each.saved_as_published]
    forms = "{saved:.1%}", "{saved_as_published:.1%}", "{recall:.3f}"
    for scorer, rule in dict.fromkeys((result.scorer, result.rule) for result in both):
        if scorer in (evaluation.default_scorer, "", SCORER):
            label = f"{LABELS[rule]}, as published" if scorer == SCORER else LABELS[rule]
            for at in targets:
                rows.append([label, f"{at:.2f}", *(f.format(**summary.loc[scorer, rule, at]) for f in forms)])
    note = (
        "Use this table only to compare with the paper of Ruan et al. Both savings are of the same aborts. "
        "Theirs also counts the environment's answers, and counts as saved the turn that was just scored."
    )
    if evaluation.published:
        note += ' Rows marked "as published" also use their scorer, their splits and their search.'
    header = ["Rule", "Target", "Saved, ours", "Saved, theirs", "Recall"]
    return Sheet("The saving as Ruan et al. count it", header, rows, note)


def auc_sheet(evaluation: Evaluation) -> Sheet:
    """A row for each scorer and turn, since columns for ten turns would not fit."""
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


def difficulty_sheet(evaluation: Evaluation, rules: list[str] | None = None) -> Sheet:
    rules = rules or list(evaluation.bands[0].recall)
    rows = [
        [
            band_label(evaluation, band.name),
            f"{band.successes:,}",
            *(_number(band.recall[rule]) for rule in rules),
        ]
        for band in evaluation.bands
    ]
    note = (
        "The target covers all successes together, so a rule can meet it and still lose many of one kind. "
        "Each cell is the share of that kind that the rule kept."
    )
    if any("tasks" in band.name for band in evaluation.bands):
        note += " Each success is in two rows: by how often its task's other episodes succeed, and by length."
    return Sheet(
        f"Recall by kind of success, at a target of {TARGETS[0]:.2f}",
        ["Kind", "Successes", *(LABELS[rule].replace(", ", ",\n") for rule in rules)],
        rows,
        note,
    )


def band_label(evaluation: Evaluation, name: str) -> str:
    """The stored name says tokens even where characters were counted."""
    name = name.replace("middling successes", "medium-length successes").replace("middling", "medium")
    return name.replace("tokens", "chars") if evaluation.unit == "characters" else name


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
