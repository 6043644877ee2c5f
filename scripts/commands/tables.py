"""The tables that close a command."""

from rich import box
from rich.table import Table

from ...rollout.metrics.meter import Metrics
from ...rollout.types import Mode, StopReason
from ..console import results
from ..report.advice import Advice
from ..report.findings import Sheet
from ..report.scorecard import FOOTNOTE, Scorecard
from .comparison import Comparison


def print_comparison(comparison: Comparison) -> None:
    cascade, chosen = comparison.cascade, comparison.rows[comparison.chosen].heldout
    if not chosen.episodes:
        results.print("\nNo episodes were held out, so there is nothing to replay.")
        return
    kind = "tasks" if comparison.new_tasks else "episodes"
    results.print(
        f"\nHeld-out {kind}, replayed exactly, at a recall target of {cascade.recall:g}", style="bold"
    )
    unseen = " that no scorer was fitted on" if comparison.new_tasks else " of the same pool"
    results.print(
        f"{chosen.episodes} episodes ({chosen.successes} successes) on {comparison.heldout_tasks} tasks"
        f"{unseen}.\nMethod: {cascade.method}. Promise: {cascade.promise}."
    )
    header = "Stop rule", "Recall", "95% interval", "Tokens saved", "With prefill", ""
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
    if auditor := comparison.rows.get("auditor"):
        results.print(f"The judge itself adds an estimated {auditor.overhead:.1%} of the policy's compute.")


def print_collection(metrics: Metrics, mode: Mode) -> None:
    def estimate(key: str, form: str, unit: str = "") -> str:
        if metrics[key] is None:
            return "unknown: no audit, or no success, to estimate it from"
        value, low, high = (format(metrics[key + end], form) for end in ("", "_low", "_high"))
        return f"{value}{unit} ({low} to {high})"

    stops = {reason.replace("_", " "): metrics[f"stop/{reason}"] for reason in StopReason}
    ended = ", ".join(f"{count} {reason}" for reason, count in stops.items() if count)
    rows = {"Episodes": f"{metrics['episodes/total']}: {ended}"}
    rows["Tokens"] = f"{metrics['tokens/generated']:,} generated, {metrics['tokens/prefilled']:,} prefilled"
    if calls := metrics["calls/total"]:
        wasted = f"{calls - (metrics['calls/productive'] or 0):,} of {calls:,} calls wasted"
        tax = "" if metrics["tax/execution"] is None else f"{metrics['tax/execution']:.1%}: "
        rows["Execution tax"] = f"{tax}{wasted}, with {metrics['tax/tokens_fraction']:.1%} of the tokens"
    if tokens := metrics["cost/tokens_per_success"]:
        money, seconds = metrics["cost/money_per_success"], metrics["cost/gpu_seconds_per_success"]
        cost = f"{tokens:,.0f} generated tokens, {seconds:,.2f} s of device time"
        rows["Cost per success"] = cost if money is None else f"{cost}, {money:.3g} in money"
    busy = metrics["slots/busy_fraction"]
    rows["Time"] = f"{metrics['time/wall_seconds']:,.0f} s" + (f", slots {busy:.1%} busy" if busy else "")
    if unanswered := metrics["gate/unanswered"]:
        rows["Scorer"] = f"no answer in {unanswered} of {metrics['gate/decisions']} rounds"
    if observed := metrics["observer/tokens"]:
        seconds = metrics["observer/gpu_seconds"]
        rows["Observer or auditor"] = f"{observed:,} tokens, {seconds:,.0f} s of device time"
    audited, succeeded = metrics["episodes/audited"], metrics["audits/succeeded"]
    if mode == "abort":
        rows["Audits"] = f"{audited} flagged episodes played on; {succeeded} succeeded"
        rows["Recall, estimated"] = estimate("recall/estimated", ".2f")
        rows["Tokens saved, estimated"] = estimate("saved/fraction_estimated", ".1%")
        if observed:
            rows["Net of that model"] = estimate("saved/net_fraction_estimated", ".1%")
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
    results.print(f"\nCollection in {mode} mode", style="bold")
    results.print(table)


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
    results.print(table, sheet.note)


def print_advice(advice: Advice) -> None:
    if advice.sheet:
        print_sheet(advice.sheet)
    results.print(f"\n{advice.headline}", style="bold", soft_wrap=True)
    for reason in advice.reasons:
        results.print(f"- {reason}")


def print_scorecard(card: Scorecard) -> None:
    table = Table("", box=box.SIMPLE_HEAD, caption=FOOTNOTE, caption_justify="left")
    for run in card.runs:
        table.add_column(run, justify="right", overflow="fold")
    for title, rows in card.sections.items():
        table.add_row(title, style="bold")
        for label, cells in rows:
            table.add_row(label, *cells)
        table.add_section()
    results.print(table)
