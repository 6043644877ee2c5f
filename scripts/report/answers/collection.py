"""Answers for a job that collects successes, as rejection sampling does: which rule yields most per token?"""

import numpy as np

from ....calibration.evaluation import LABELS, NO_SCORER, SIMPLE_STOPS, TARGETS, Evaluation
from ..findings import Sheet, band_label
from ..words import RECALL, counted, limit_label
from .answer import Answer, Lines, call, frozen_gate_lines, limit_lines
from .question import Limit, Outlook, Question, Yields

WORTHWHILE = 1.05
"""The least successes per token, against a job without aborts, for which a rule is worth its trouble."""
LEAST_LEAD = 1.03
"""doomcut must yield this many times what the best simple rule does."""
FEW_SUCCESSES = 100
TOO_FEW_SUCCESSES = 30
"""With fewer, even a large gain would go unseen."""
FEWEST_TO_ADVISE = 15
"""All splits share their successes, so with fewer than this they agree on a gain that is only luck."""
FEW_SPLITS = 5

_CAVEATS = {
    "token_cap": " A hard limit on length, which cuts a reply short, would lose more successes.",
    "error_count": (
        " An error is an action that the environment rejects, or an answer with words such as "
        '"error", "invalid", "could not" or "provide a valid" in its first 120 characters.'
    ),
}


def answer_collection(evaluation: Evaluation, question: Question) -> Answer:
    """A simple rule has no audits, so the gate has none either, unless the job's settings ask for them."""
    yields = question.yields or _stored_yields(evaluation)
    audits = evaluation.audit_probability or 0
    gate = yields.gate.with_audits(audits)
    simple = yields.simple
    sheet = _sheet(evaluation, yields, audits)
    cautions = _cautions(evaluation)
    gate_leads = gate.gain >= LEAST_LEAD * simple.gain

    limit_pays = yields.limit is not None and _pays(evaluation, simple)
    if _pays(evaluation, gate) and (gate_leads or not limit_pays):
        return _turn_on(evaluation, question, yields, sheet, audits)
    if yields.limit and limit_pays:
        against = f"doomcut gives {gate.gain:.2f}, which is not {LEAST_LEAD - 1:.0%} more."
        if gate_leads:
            against = f"doomcut may give more ({gate.gain:.2f}), but these episodes are too few to show it."
        reasons = [
            f"That gives {_times(evaluation, simple)}. {against}",
            f"On these episodes, that limit keeps {yields.limit.recall:.1%} of the successes, and saves "
            f"{yields.limit.saved:.1%} of the {evaluation.unit}.{_CAVEATS.get(yields.limit.rule, '')}",
            _given_up(evaluation, yields, simple),
        ]
        setting = limit_label(evaluation, yields.limit.rule, yields.limit.count)
        article = "an" if setting.startswith("error") else "a"
        return Answer(
            headline=f"Set {article} {setting}: you do not need doomcut for this job.",
            reasons=reasons + cautions,
            sheet=sheet,
            lines=[limit_lines(evaluation, yields.limit.rule, yields.limit.count)],
        )
    if max(gate.gain, simple.gain) > WORTHWHILE or evaluation.successes < TOO_FEW_SUCCESSES:
        more = "Collect more episodes, of more tasks."
        if evaluation.splits < FEW_SPLITS:
            more = "Evaluate over more splits, with --splits or calibration.splits."
        reason = f"A gain is possible, but the 95% intervals allow for none at all. {more}"
        if evaluation.successes < FEWEST_TO_ADVISE:
            reason = f"To tell a gain from luck takes {FEWEST_TO_ADVISE} successes. Collect more episodes."
        headline = "This evaluation cannot say whether aborts would pay."
        lines = _online_lines(question, "Meanwhile, this gate finds out as it goes what pays")
        return Answer(headline, [reason, *cautions], sheet, lines)
    reason = (
        f"At no recall does a rule give {WORTHWHILE - 1:.0%} more successes per "
        f"{evaluation.unit.removesuffix('s')}."
    )
    return Answer("Leave aborts off: these episodes show no clear gain.", [reason, *cautions], sheet)


def _turn_on(
    evaluation: Evaluation, question: Question, yields: Yields, sheet: Sheet, audits: float
) -> Answer:
    gate = yields.gate.with_audits(audits)
    headline = f"Turn aborts on, at a recall target of {yields.target:.2f}: {_times(evaluation, gate)}."
    reasons = [
        f"The best simple rule, at its own best limit, gives {yields.simple.gain:.2f}.",
        _given_up(evaluation, yields, yields.gate),
    ]
    if evaluation.method != "expected":
        reasons.append(f"The figures are for the method `{evaluation.method}`.")
    if audits:
        reasons.append(
            f"The figures allow for audits: {audits:.0%} of the flagged episodes (those that look doomed) "
            "are drawn at random and run on, to measure what aborts cost."
        )
    else:
        reasons.append(
            "Audits, which let a random few doomed episodes run on, are off, so the job will not measure its "
            f"own recall. With the usual 10% of them, the gain is {yields.gate.with_audits(0.1).gain:.2f}."
        )
    if not evaluation.notes:  # Only logs have notes, and those are paid for already.
        episodes = round(evaluation.episodes / (gate.mean_recall + gate.mean_saved - 1))
        reasons.append(
            f"Calibration took {evaluation.episodes:,} episodes without aborts. If you have no other use for "
            f"them, it takes about {episodes:,} episodes with aborts to repay them, and a shorter job is "
            "cheaper without doomcut."
        )
    lines = frozen_gate_lines(evaluation, question, yields.target, audits)
    where = "Or, if the policy or the tasks will change, use a gate that finds its own recall as it goes"
    lines += _online_lines(question, where)
    return Answer(headline, reasons + _cautions(evaluation), sheet, lines, uses_gate=True)


def _online_lines(question: Question, where: str) -> list[Lines]:
    if question.kind != "logs":  # The collector's gate, and one for a user's own scores, are frozen.
        return []
    gate = call("doomcut.Gate", aim="collection", **question.settings)
    return [Lines(where, "python", f"import doomcut\ngate = {gate}")]


def _pays(evaluation: Evaluation, outlook: Outlook) -> bool:
    """Return whether the gain is worthwhile, and its 95% interval rules out that there is none."""
    if evaluation.successes < FEWEST_TO_ADVISE:
        return False
    return outlook.gain > WORTHWHILE and _gain_interval(evaluation, outlook)[0] > 1


def _gain_interval(evaluation: Evaluation, outlook: Outlook) -> tuple[float, float]:
    """Give Fieller's interval: the gains g at which `recall - g * (1 - saved)` could have a mean of 0."""
    gains = np.geomspace(0.01, 1000, 2001)
    spent = 1 - np.array(outlook.saved)
    margins = np.array(outlook.recall) - gains[:, None] * spent
    possible = gains[np.abs(margins.mean(axis=1)) <= evaluation.margin(margins)]
    return float(possible.min(initial=outlook.gain)), float(possible.max(initial=outlook.gain))


def _times(evaluation: Evaluation, outlook: Outlook) -> str:
    return f"{outlook.gain:.2f} times the successes per {evaluation.unit.removesuffix('s')}"


def _given_up(evaluation: Evaluation, yields: Yields, outlook: Outlook) -> str:
    text = f"Aborts give up {1 - outlook.mean_recall:.0%} of the successes"
    if not outlook.hard_successes:
        return f"{text}, and as a rule more of the hard ones."
    lost = 1 - outlook.hard_kept / outlook.hard_successes
    kind = band_label(evaluation, yields.hard)
    where = f"those on {kind}" if "tasks" in kind else f"the {kind}"
    return f"{text}, and {lost:.0%} of {where}. If you need those, choose a higher recall from the report."


def _cautions(evaluation: Evaluation) -> list[str]:
    if evaluation.successes >= FEW_SUCCESSES:
        return []
    return [
        f"With only {evaluation.successes} successes, these figures are rough. More episodes may change the "
        "answer."
    ]


def _row(evaluation: Evaluation, label: str, outlook: Outlook) -> list[str]:
    gain = f"{outlook.gain:.2f}"
    if evaluation.splits > 1:
        low, high = _gain_interval(evaluation, outlook)
        gain += f" ({low:.2f} to {high:.2f})" if high < 1000 else f" (at least {low:.2f})"
    return [label, f"{outlook.mean_recall:.2f}", f"{outlook.mean_saved:.1%}", gain]


def _header(evaluation: Evaluation) -> list[str]:
    return ["Recall", "Saved", f"Successes per {evaluation.unit.removesuffix('s')}"]


def _note(evaluation: Evaluation) -> str:
    interval = ", with a 95% interval" if evaluation.splits > 1 else ""
    return (
        f"{RECALL}, and Saved is the share of {counted(evaluation)} that aborts avoid, on held-out episodes. "
        f"The last column is relative to a job without aborts{interval}."
    )


def _sheet(evaluation: Evaluation, yields: Yields, audits: float) -> Sheet:
    usual = TARGETS[0]
    rows = [_row(evaluation, f"doomcut, best target ({yields.target:.2f})", yields.gate.with_audits(audits))]
    if yields.target != usual:
        rows.append(_row(evaluation, f"doomcut, target {usual:.2f}", yields.curve[usual].with_audits(audits)))
    label = "best simple rule"
    if yields.limit:
        label += f" ({LABELS[yields.limit.rule]} {yields.limit.count:,})"
    rows.append(_row(evaluation, label, yields.simple))
    note = _note(evaluation)
    if yields.gate.flagged:  # An earlier release stored too little to choose in this way.
        note += (
            " Each split chose its best target, rule and limit without seeing the episodes that test them."
        )
    return Sheet("What aborts would yield", ["Rule", *_header(evaluation)], rows, note)


def curve_sheet(evaluation: Evaluation, yields: Yields) -> Sheet:
    """Tabulate doomcut's yield at every target, for a user who would give up fewer successes."""
    rows = []
    for target, outlook in sorted(yields.curve.items(), reverse=True):
        hard = f"{outlook.hard_kept / outlook.hard_successes:.2f}" if outlook.hard_successes else "n/a"
        rows.append([*_row(evaluation, f"{target:.2f}", outlook), hard])
    note = f"{_note(evaluation)} There are no audits. The hardest are: {band_label(evaluation, yields.hard)}."
    header = ["Target", *_header(evaluation), "Recall of the hardest"]
    return Sheet("doomcut at every recall target", header, rows, note.replace("last column", "yield"))


def _stored_yields(evaluation: Evaluation) -> Yields:
    """Take the best of the usual targets, for an evaluation that was stored without a question."""
    curve = {}
    for target in TARGETS:
        result = evaluation.result(evaluation.default_scorer, evaluation.method, target)
        curve[target] = Outlook(recall=result.recall, saved=result.saved)
    target = max(curve, key=lambda target: curve[target].gain)
    limits = [
        evaluation.of_limit(each)
        for each in evaluation.results
        if each.scorer == NO_SCORER and each.rule in SIMPLE_STOPS and each.target in TARGETS
    ]
    best = max(limits, key=lambda each: Outlook(recall=each.recall, saved=each.saved).gain)
    simple = Outlook(recall=best.recall, saved=best.saved)
    limit = None
    if best.limit is not None:
        limit = Limit(rule=best.rule, count=best.limit, recall=simple.mean_recall, saved=simple.mean_saved)
    return Yields(curve=curve, target=target, gate=curve[target], limit=limit, simple=simple)
