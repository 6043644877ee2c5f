"""The tables that close a command."""

from pathlib import Path

from rich import box
from rich.table import Table

from ...calibration import Cascade
from ...rollout.metrics.meter import Metrics
from ...rollout.types import Mode, StopReason
from ..console import results, say
from ..report.advice import Advice
from ..report.findings import Sheet
from ..report.scorecard import FOOTNOTE, TERMS, Scorecard
from ..report.words import RECALL, SIMPLE_RULE, aim, scorer_label, scorer_terms
from .comparison import Comparison

_COLLECTIONS = {
    "abort": "Collected with aborts",
    "shadow": "Collected without aborts (shadow mode)",
    "off": "Collected without aborts (the gate was off)",
}


def print_comparison(comparison: Comparison) -> None:
    cascade, chosen = comparison.cascade, comparison.rows[comparison.chosen].heldout
    if not chosen.episodes:
        results.print("\nNo episodes were held out, so there is nothing to replay.")
        return
    results.print(
        f"\nWhat each rule does to held-out episodes, at a recall target of {cascade.recall:g}", style="bold"
    )
    header = "Rule", "Recall", "95% interval", "Tokens saved", "With prompts", ""
    table = Table(*header, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)  # fits 80 columns
    for column in table.columns[1:5]:
        column.justify = "right"
    for name, row in comparison.rows.items():
        result, used = row.heldout, name == comparison.chosen
        if name == "token_cap":
            table.add_section()
        table.add_row(
            row.label,
            f"{result.recall:.3f}" if result.successes else "unknown",
            "{:.2f} to {:.2f}".format(*result.recall_interval),
            f"{result.saved_fraction:.1%}",
            f"{result.saved_total_fraction:.1%}",
            "<- used" if used else "",
            style="bold" if used else None,
        )
    results.print(table)
    unseen = " that no scorer was fitted on" if comparison.new_tasks else ""
    say(
        f"{RECALL}. The last two columns are the share of generated tokens that aborts avoid, and the share "
        "with prompt tokens counted too. The upper rows are scorers, the models that predict failure. "
        f"{SIMPLE_RULE}, as in the lower rows. All were tested on {chosen.episodes} episodes "
        f"({chosen.successes} successes) of {comparison.heldout_tasks} tasks{unseen}."
    )
    terms = scorer_terms(comparison.rows)
    if comparison.layer is not None:
        terms[scorer_label("probe")] += f" Layer {comparison.layer} did best."
    _print_terms(terms)
    if auditor := comparison.rows.get("auditor"):
        say(f"The judge itself adds an estimated {auditor.overhead:.1%} of the policy's compute.")


def print_cascade(cascade: Cascade, path: Path, verb: str = "Wrote") -> None:
    results.print(f"\n{verb} {path}", soft_wrap=True)
    say(f"This file is a cascade: a calibrated rule for when to abort an episode. {aim(cascade)}")


def print_collection(metrics: Metrics, mode: Mode) -> None:
    def estimate(key: str, form: str, unit: str = "") -> str:
        if metrics[key] is None:
            return "unknown: no audit, or no success, to estimate it from"
        value, low, high = (format(metrics[key + end], form) for end in ("", "_low", "_high"))
        return f"{value}{unit} ({low} to {high})"

    stops = {reason.replace("_", " "): metrics[f"stop/{reason}"] for reason in StopReason}
    ended = ", ".join(f"{count} {reason}" for reason, count in stops.items() if count)
    if late := (metrics["episodes/succeeded"] or 0) - (stops["succeeded"] or 0):
        ended += f". {late} more had enough reward to succeed when they were cut short"
    rows = {"Episodes": f"{metrics['episodes/total']}: {ended}"}
    rows["Tokens"] = f"{metrics['tokens/generated']:,} generated, {metrics['tokens/prefilled']:,} of prompts"
    if calls := metrics["calls/total"]:
        wasted = f"{calls - (metrics['calls/productive'] or 0):,} of {calls:,} model calls wasted"
        tax = "" if metrics["tax/execution"] is None else f"{metrics['tax/execution']:.1%}: "
        rows["Execution tax"] = f"{tax}{wasted}, with {metrics['tax/tokens_fraction']:.1%} of the tokens"
    if tokens := metrics["cost/tokens_per_success"]:
        money, seconds = metrics["cost/money_per_success"], metrics["cost/gpu_seconds_per_success"]
        cost = f"{tokens:,.0f} generated tokens, {seconds:,.2f} s of device time"
        rows["Cost per success"] = cost if money is None else f"{cost}, {money:.3g} in money"
    busy = metrics["slots/busy_fraction"]
    rows["Time"] = f"{metrics['time/wall_seconds']:,.0f} s" + (
        f", with episode slots {busy:.1%} busy" if busy else ""
    )
    if unanswered := metrics["gate/unanswered"]:
        rows["Scorer"] = f"gave no score at {unanswered} of {metrics['gate/decisions']} checks"
    if observed := metrics["observer/tokens"]:
        seconds = metrics["observer/gpu_seconds"]
        rows["Observer or judge model"] = f"{observed:,} tokens, {seconds:,.0f} s of device time"
    audited, succeeded = metrics["episodes/audited"], metrics["audits/succeeded"]
    if mode == "abort":
        rows["Audits"] = f"{audited} flagged episodes ran on; {succeeded} succeeded"
        rows["Recall, estimated"] = estimate("recall/estimated", ".2f")
        rows["Tokens saved, estimated"] = estimate("saved/fraction_estimated", ".1%")
        if observed:
            rows["Less that model's cost"] = estimate("saved/net_fraction_estimated", ".1%")
        rows["Device time saved, estimated"] = estimate("saved/gpu_seconds_estimated", ",.0f", " s")
        if metrics["saved/money_estimated"] is not None:
            rows["Money saved, estimated"] = estimate("saved/money_estimated", ",.2f")
    elif metrics["gate/decisions"]:
        share = (metrics["audits/tokens_after_flag"] or 0) / (metrics["tokens/generated"] or 1)
        lost = f"{succeeded} of {metrics['episodes/succeeded']} successes"
        rows["Flagged"] = f"{audited}; aborts would save {share:.1%} of the tokens and lose {lost}"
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
        column.justify, column.overflow = "right", "fold"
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


def print_advice(advice: Advice) -> None:
    if advice.sheet:
        print_sheet(advice.sheet)
    results.print(f"\n{advice.headline}", style="bold", soft_wrap=True)
    for reason in advice.reasons:
        say(reason, bullet=True)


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
