"""The tables that close a command."""

from pathlib import Path

from rich import box
from rich.table import Table

from ...calibration import Cascade
from ...rollout.gating.types import Metrics, Mode
from ...rollout.types import StopReason
from ..console import results, say
from ..report.answers import Answer
from ..report.findings import Sheet
from ..report.scorecard import FOOTNOTE, TERMS, Scorecard
from ..report.words import RECALL, SIMPLE_RULE, aim, scorer_terms
from .comparison import Comparison

_COLLECTIONS = {
    "abort": "Collected with aborts",
    "shadow": "Collected without aborts (shadow mode)",
    "off": "Collected without aborts (the gate was off)",
}


def print_comparison(comparison: Comparison) -> None:
    cascade = comparison.cascade
    chosen = comparison.rows[comparison.chosen].heldout
    if not chosen.episodes:
        say(
            "The episodes were used to learn to predict failure, and to set the threshold. None was held "
            "out, so use `doomcut evaluate` to see what it will save."
        )
        return
    results.print(
        f"\nWhat each rule does to held-out episodes, at a recall target of {cascade.recall:g}", style="bold"
    )
    header = ["Rule", "Recall", "95% interval", "Tokens saved", "With prompts", ""]
    table = Table(*header, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)  # It fits 80 columns.
    for column in table.columns[1:5]:
        column.justify = "right"
    for name, row in comparison.rows.items():
        result = row.heldout
        low, high = result.recall_interval
        used = name == comparison.chosen
        if name == "token_cap":
            table.add_section()
        table.add_row(
            row.label,
            f"{result.recall:.3f}" if result.successes else "unknown",
            f"{low:.2f} to {high:.2f}",
            f"{result.saved_fraction:.1%}",
            f"{result.saved_total_fraction:.1%}",
            "<- used" if used else "",
            style="bold" if used else None,
        )
    results.print(table)
    unseen = " that no scorer was fitted on" if cascade.promise == "new_tasks" else ""
    say(
        f"{RECALL}. The last two columns are the share of generated tokens that aborts avoid, and the share "
        "with prompt tokens counted too. The upper rows are scorers, the models that predict failure. "
        f"{SIMPLE_RULE}, as in the lower rows. All were tested on {chosen.episodes} episodes "
        f"({chosen.successes} successes) of {comparison.heldout_tasks} tasks{unseen}."
    )
    _print_terms(scorer_terms(comparison.rows))
    if comparison.layer is not None:
        say(f"Layer {comparison.layer} did best among the hidden states.")
    if comparison.overhead:
        say(f"The judge itself adds an estimated {comparison.overhead:.1%} of the policy's compute.")


def print_cascade(cascade: Cascade, path: Path, verb: str = "Wrote") -> None:
    results.print(f"\n{verb} {path}", soft_wrap=True)
    say(f"This file is a cascade: a calibrated rule for when to abort an episode. {aim(cascade)}")


def _collection_rows(metrics: Metrics) -> dict[str, str]:
    stops = {reason.replace("_", " "): metrics[f"stop/{reason}"] for reason in StopReason}
    ended = ", ".join(f"{count} {reason}" for reason, count in stops.items() if count)
    late = (metrics["episodes/succeeded"] or 0) - (stops["succeeded"] or 0)
    if late:
        ended += f". {late} more had enough reward to succeed when they were cut short"
    rows = {"Episodes": f"{metrics['episodes/total']}: {ended}"}
    rows["Tokens"] = f"{metrics['tokens/generated']:,} generated, {metrics['tokens/prefilled']:,} of prompts"
    calls = metrics["calls/total"]
    if calls:
        wasted = f"{calls - (metrics['calls/productive'] or 0):,} of {calls:,} model calls wasted"
        tax = "" if metrics["tax/execution"] is None else f"{metrics['tax/execution']:.1%}: "
        rows["Execution tax"] = f"{tax}{wasted}, with {metrics['tax/tokens_fraction']:.1%} of the tokens"
    if metrics["cost/tokens_per_success"]:
        cost = f"{metrics['cost/tokens_per_success']:,.0f} generated tokens"
        cost += f", {metrics['cost/gpu_seconds_per_success']:,.2f} s of device time"
        if metrics["cost/money_per_success"] is not None:
            cost += f", {metrics['cost/money_per_success']:.3g} in money"
        rows["Cost per success"] = cost
    rows["Time"] = f"{metrics['time/wall_seconds']:,.0f} s"
    if metrics["slots/busy_fraction"]:
        rows["Time"] += f", with episode slots {metrics['slots/busy_fraction']:.1%} busy"
    if metrics["gate/unanswered"]:
        rows["Scorer"] = (
            f"gave no score at {metrics['gate/unanswered']} of {metrics['gate/decisions']} checks"
        )
    if metrics["observer/tokens"]:
        seconds = metrics["observer/gpu_seconds"]
        rows["Observer or judge model"] = (
            f"{metrics['observer/tokens']:,} tokens, {seconds:,.0f} s of device time"
        )
    return rows


def _gate_rows(metrics: Metrics, mode: Mode) -> dict[str, str]:
    def estimate(key: str, form: str, unit: str = "") -> str:
        if metrics[key] is None:
            return "unknown: no audit, or no success, to estimate it from"
        return (
            f"{metrics[key]:{form}}{unit} ({metrics[key + '_low']:{form}} to {metrics[key + '_high']:{form}})"
        )

    audited = metrics["episodes/audited"]
    succeeded = metrics["audits/succeeded"]
    rows = {}
    if mode == "abort":
        rows["Audits"] = f"{audited} flagged episodes ran on; {succeeded} succeeded"
        rows["Recall, estimated"] = estimate("recall/estimated", ".2f")
        rows["Tokens saved, estimated"] = estimate("saved/fraction_estimated", ".1%")
        if metrics["observer/tokens"]:
            rows["Less that model's cost"] = estimate("saved/net_fraction_estimated", ".1%")
        rows["Device time saved, estimated"] = estimate("saved/gpu_seconds_estimated", ",.0f", " s")
        if metrics["saved/money_estimated"] is not None:
            rows["Money saved, estimated"] = estimate("saved/money_estimated", ",.2f")
    elif metrics["gate/decisions"]:
        share = (metrics["audits/tokens_after_flag"] or 0) / (metrics["tokens/generated"] or 1)
        lost = f"{succeeded} of {metrics['episodes/succeeded']} successes"
        rows["Flagged"] = f"{audited}; aborts would save {share:.1%} of the tokens and lose {lost}"
    return rows


def print_collection(metrics: Metrics, mode: Mode) -> None:
    rows = _collection_rows(metrics) | _gate_rows(metrics, mode)
    table = Table(box=None, show_header=False, padding=(0, 1))
    for label, text in rows.items():
        table.add_row(label, text)
    results.print(f"\n{_COLLECTIONS[mode]}", style="bold")
    results.print(table)
    notes = []
    if "Execution tax" in rows:
        notes.append(
            "The execution tax is wasted model calls (malformed or cut-off replies) over useful ones."
        )
    if "Audits" in rows or "Flagged" in rows:
        notes.append("An episode is flagged when it looks doomed.")
    if "Audits" in rows:
        notes.append(
            "It is then aborted, unless a random draw makes it an audit, which runs on. The estimates and "
            f"their 95% intervals come from the audits. {RECALL}."
        )
    if notes:
        say(" ".join(notes))


def print_sheet(sheet: Sheet) -> None:
    table = Table(
        *sheet.header,
        box=box.HORIZONTALS,
        collapse_padding=True,
        pad_edge=False,
        show_lines="\n" in sheet.rows[-1][-1],
    )
    for column in table.columns[1:]:
        column.justify = "right"
        column.overflow = "fold"
    for row in sheet.rows:
        table.add_row(*row)
    results.print(f"\n{sheet.title}", style="bold")
    results.print(table)
    if sheet.note:
        say(sheet.note)
    _print_terms(sheet.terms)


def _print_terms(terms: dict[str, str]) -> None:
    for term, meaning in terms.items():
        say(f"{term}: {meaning}", bullet=True)


def print_answer(answer: Answer) -> None:
    results.print(f"\n{answer.headline}", style="bold", soft_wrap=True)
    for reason in answer.reasons:
        say(reason, bullet=True)
    for lines in answer.lines:
        results.print()
        say(f"{lines.purpose}:")
        results.print(
            lines.text, style="cyan", soft_wrap=True
        )  # It is not indented, so that it can be pasted.
    if answer.sheet:
        print_sheet(answer.sheet)


def print_scorecard(card: Scorecard) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    for run in card.runs:
        table.add_column(run, justify="right", overflow="fold")
    for title, rows in card.sections.items():
        table.add_row(title, style="bold")
        for label, cells in rows:
            table.add_row(label, *cells)
        table.add_section()
    results.print(table)
    say(FOOTNOTE)
    _print_terms(TERMS)
