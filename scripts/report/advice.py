"""Recommends, from an evaluation, to turn aborts on, to set a simple limit, or to leave aborts off.

Each rule is judged by its gain in successes per token, `recall / (1 - saved)`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...calibration.calibrate import MORE_DECISIONS
from ...calibration.evaluation import LABELS, NO_SCORER, SIMPLE_STOPS, TARGETS, Evaluation
from ...calibration.methods.expected import successes_required
from .findings import Sheet, band_label
from .words import RECALL, SIMPLE_RULE, counted

WORTHWHILE = 1.05
"""Successes for each token, against a run without aborts, that must remain one standard deviation down."""
ENOUGH_OF_THE_BEST = 0.8
"""The highest target with this share of the best gain is advised, since lost successes bias training."""
LEAST_LEAD = 0.02
"""In the share of tokens saved less that of successes lost: what a gate must add to a simple rule."""
FEW_SUCCESSES = 100
FEW_SPLITS = 10
FEW_GO_ON = 0.25
"""With a smaller share of episodes that go on after one reply, as after a retry, a task has one turn."""
AUDITS = 0.1
"""The gate's default, for an evaluation that does not say."""

_SETTINGS = {
    "token_cap": ("a token cap of {limit:,}{unit}, checked between turns", "generated that many"),
    "turn_cap": ("a turn cap of {limit:,}", "had that many"),
    "error_count": ("an error limit of {limit:,}", "had that many errors"),
    "repeated_action": ("a repeat limit of {limit:,}", "repeated an earlier action that often"),
}
_CAVEATS = {
    "token_cap": " A hard limit on length, which cuts a reply short, would lose more successes.",
    "error_count": (
        " An error is an action that the environment rejects, or an answer with words such as "
        '"error", "invalid", "could not" or "provide a valid" in its first 120 characters.'
    ),
}


@dataclass(frozen=True)
class Advice:
    target: float | None
    """None advises against a gate."""
    headline: str
    reasons: list[str]
    sheet: Sheet | None = None
    """The saving at each target, beside the best simple rule's."""


@dataclass(frozen=True, eq=False)
class _Outlook:
    """What a job should see under one rule and target. Each array has a value for each split."""

    target: float
    rule: str
    recall: np.ndarray
    saved: np.ndarray
    limit: int | None = None
    """For a simple rule, the count that these figures are of."""

    @property
    def gain(self) -> np.ndarray:
        """The successes per token, against a job without aborts."""
        return self.recall / (1 - self.saved).clip(1e-9)

    @property
    def net(self) -> float:
        """The share of the tokens that are saved, less the share of the successes that are lost."""
        return float(np.mean(self.recall + self.saved - 1))


def advise(evaluation: Evaluation) -> Advice:
    """Advise on the default scorer, with the method and the audit probability of the evaluation's job."""
    going_on = evaluation.aucs[0].alive if evaluation.aucs else 0
    if not going_on:
        reason = (
            f"Every episode ends after one reply, so more of them would change nothing. {MORE_DECISIONS}."
        )
        return Advice(None, "Leave aborts off: the gate had no chance to act.", [reason])
    audits = AUDITS if evaluation.audit_probability is None else evaluation.audit_probability
    gates = {target: _with_gate(evaluation, target, audits) for target in TARGETS}
    limits = {target: _with_best_limit(evaluation, target) for target in TARGETS}
    gate = _choose(each for each in gates.values() if _is_shown(evaluation, each))
    limit = _choose(each for each in limits.values() if _is_shown(evaluation, each))
    target = (gate or limit or gates[TARGETS[0]]).target

    reasons = [_expectation(evaluation, gates[target], audits), _against(evaluation, limit or limits[target])]
    reasons += _better_method(evaluation, target)
    reasons += _cautions(evaluation)
    sheet = _sheet(evaluation, limits)
    hoped = _choose(gates.values()) or _choose(limits.values())
    if not gate and hoped and (not limit or hoped.net - limit.net >= LEAST_LEAD):
        more = "Collect more episodes, of more tasks."
        if evaluation.splits < FEW_SPLITS:
            more = "Evaluate over more splits, with --splits or calibration.splits."
        reason = f"The figures look good, but their 95% interval allows for no gain at all. {more}"
        return Advice(None, "This evaluation cannot say whether aborts would pay.", [reason, *reasons], sheet)
    if limit and (not gate or gate.net - limit.net < LEAST_LEAD):
        count = evaluation.result(NO_SCORER, limit.rule, limit.target).limit
        if count is not None:  # Format version 1 stores no limits.
            headline, how = _set_a_limit(evaluation, limit, count, gate_pays=gate is not None)
            return Advice(None, headline, how + reasons, sheet)
    if not gate and going_on < FEW_GO_ON:
        reason = f"Only {going_on:.1%} of the episodes go on after their first reply. {MORE_DECISIONS}."
        return Advice(None, "Leave aborts off: the gate had little chance to act.", [reason, *reasons], sheet)
    if not gate:
        return Advice(None, "Leave aborts off: these episodes show no clear gain.", reasons, sheet)
    headline = f"Turn aborts on, at a recall target of {target:.2f}"
    if not evaluation.notes:  # Only logs have notes, and those are paid for already.
        episodes = round(evaluation.episodes / gate.net)
        headline += f", for a job of over {episodes:,} episodes"
        reasons.append(
            f"Calibration took {evaluation.episodes:,} episodes without aborts. If you have no other use for "
            f"them, it takes about {episodes:,} episodes with aborts to repay them, and a shorter job is "
            "cheaper without doomcut."
        )
    return Advice(target, f"{headline}.", reasons, sheet)


def _with_gate(evaluation: Evaluation, target: float, audits: float) -> _Outlook:
    """Audits give back their share of the lost successes and of the saved tokens, but not the overhead."""
    result = evaluation.result(evaluation.default_scorer, evaluation.method, target)
    recall = 1 - (1 - audits) * (1 - np.array(result.recall))
    saved = (1 - audits) * np.array(result.saved) - audits * np.array(result.overhead)
    return _Outlook(target, result.rule, recall=recall, saved=saved)


def _with_best_limit(evaluation: Evaluation, target: float) -> _Outlook:
    results = [each for each in evaluation.results if each.rule in SIMPLE_STOPS and each.target == target]
    best = max(map(evaluation.of_limit, results), key=lambda each: float(np.mean(each.saved)))
    recall = np.array(best.recall)
    return _Outlook(target, best.rule, recall=recall, saved=np.array(best.saved), limit=best.limit)


def _is_shown(evaluation: Evaluation, outlook: _Outlook) -> bool:
    """Return whether the 95% intervals rule out that it saves nothing, and that it loses what it saves."""
    figures = (outlook.saved, outlook.recall + outlook.saved - 1)
    return all(evaluation.interval(each)[0] > 0 for each in figures)


def _choose(outlooks: Iterable[_Outlook]) -> _Outlook | None:
    """Take the highest target that clearly pays, and that has enough of the best gain."""
    paying = [each for each in outlooks if each.gain.mean() - each.gain.std() > WORTHWHILE]
    if not paying:
        return None
    best = max(each.gain.mean() - 1 for each in paying)
    enough = [each for each in paying if each.gain.mean() - 1 >= ENOUGH_OF_THE_BEST * best]
    return max(enough, key=lambda each: each.target)


def _expectation(evaluation: Evaluation, gate: _Outlook, audits: float) -> str:
    text = "At" if evaluation.method == "expected" else f"With the method `{evaluation.method}`, at"
    text += (
        f" a recall target of {gate.target:.2f}, a job with doomcut should keep {gate.recall.mean():.1%} of "
        f"its successes (± {gate.recall.std():.1%}) and save {gate.saved.mean():.1%} of its "
        f"{counted(evaluation)} (± {gate.saved.std():.1%}), for {gate.gain.mean():.2f} times the successes "
        f"per {evaluation.unit.removesuffix('s')}."
    )
    if audits:
        text += (
            f" That allows for audits: {audits:.0%} of the flagged episodes (those that look doomed) are "
            "drawn at random and run on, to measure what aborts cost."
        )
    return text


def _set_a_limit(
    evaluation: Evaluation, limit: _Outlook, count: int, gate_pays: bool
) -> tuple[str, list[str]]:
    setting, condition = _SETTINGS[limit.rule]
    setting = setting.format(limit=count, unit=" characters" if evaluation.unit == "characters" else "")
    # An evaluation that an earlier release stored has only the figures of each split's own limit.
    subject = "That" if limit.limit == count else "A limit that is set in this way"
    how = [
        f"Start no new turn once an episode has {condition}. {subject} keeps {limit.recall.mean():.1%} of "
        f"the successes, and saves {limit.saved.mean():.1%} of the {evaluation.unit}."
        + _CAVEATS.get(limit.rule, "")
    ]
    if gate_pays:
        how.append(
            f"In savings minus lost successes, doomcut does not beat this by {100 * LEAST_LEAD:g} points."
        )
    how.append(
        "In training, such a rule biases the gradient against the successes that it cuts, and goes stale as "
        "the policy changes. doomcut corrects both, but saves less while it does."
    )
    return f"Set {setting}: you do not need doomcut for this job.", how


def _against(evaluation: Evaluation, limit: _Outlook) -> str:
    """Compare at the recall that the simple rule really has, since a limit is a whole number."""
    recall = float(limit.recall.mean())
    theirs = limit.saved.mean()
    ours = evaluation.saved_at(evaluation.default_scorer, evaluation.method, recall)
    noise = np.std(evaluation.result(evaluation.default_scorer, evaluation.method, limit.target).saved)
    verdict = "is ahead of" if ours > theirs else "is behind"
    if abs(ours - theirs) <= noise:
        verdict = "is within noise of"
    return (
        f"At an equal recall of {recall:.3f} and without audits, doomcut {verdict} the best simple rule "
        f"({LABELS[limit.rule]}): it saves {ours:.1%} against {theirs:.1%}."
    )


def _better_method(evaluation: Evaluation, target: float) -> list[str]:
    """Where evidence builds up slowly, a threshold for each turn can wait for it, and ours cannot."""
    ours = evaluation.figures(evaluation.result(evaluation.default_scorer, evaluation.method, target))
    theirs = evaluation.figures(evaluation.result(evaluation.default_scorer, "paper", target))
    lead = theirs["saved_at_target"] - ours["saved_at_target"]
    if lead <= max(LEAST_LEAD, ours["saved_sd"], theirs["saved_sd"]):
        return []
    return [
        f"On these episodes the method of Ruan et al. saves more at a recall of {target:.2f}: "
        f"{theirs['saved_at_target']:.1%} against {ours['saved_at_target']:.1%}. Try --method paper, which "
        "is for a fixed policy and has no guarantee."
    ]


def _cautions(evaluation: Evaluation) -> list[str]:
    cautions = []
    for band in evaluation.bands:
        kept = band.recall[evaluation.method]
        if band.successes >= 10 and kept is not None and kept < TARGETS[0] - 0.1:
            cautions.append(
                f"doomcut's losses are uneven: at a target of {TARGETS[0]:.2f}, recall on "
                f"{band_label(evaluation, band.name)} is only {kept:.2f}."
            )
    needed = math.ceil(successes_required(TARGETS[0], evaluation.sample_size) / evaluation.shares[1])
    if evaluation.successes < needed:
        cautions.append(
            f"Calibrating to a recall of {TARGETS[0]:.2f} needs about {needed:,} successes, and there are "
            f"{evaluation.successes:,}. Collect more tasks, with fewer episodes of each."
        )
    elif evaluation.successes < FEW_SUCCESSES:
        cautions.append(
            f"With only {evaluation.successes} successes, these figures are rough. More episodes may change "
            "the advice."
        )
    if evaluation.notes and evaluation.promise == "new_tasks" and evaluation.sample_size > 1:
        cautions.append("This is for new tasks. If your job repeats the same tasks, try --promise pool.")
    if evaluation.notes and evaluation.promise == "pool" and evaluation.sample_size == 1:
        cautions.append(
            "The predictions use the outcomes of each task's other episodes. That holds if your job comes "
            "back to these tasks with much the same policy. If the logs are from training, give --group the "
            "field that holds the step."
        )
    return cautions


def _sheet(evaluation: Evaluation, limits: dict[float, _Outlook]) -> Sheet:
    saving = "{saved:.1%}"
    interval = ""
    if evaluation.splits > 1:
        saving += " ({saved_low:.0%}-{saved_high:.0%})"
        interval = ", with a 95% interval"
    rows = []
    for target, limit in limits.items():
        ours = evaluation.figures(evaluation.result(evaluation.default_scorer, evaluation.method, target))
        theirs = evaluation.figures(evaluation.of_limit(evaluation.result(NO_SCORER, limit.rule, target)))
        name = LABELS[limit.rule]
        if theirs["limit"] is not None:
            name += f" {theirs['limit']:,}"
        row = [f"{target:.2f}", saving.format_map(ours), f"{ours['recall']:.3f}"]
        row += [name, saving.format_map(theirs), f"{theirs['recall']:.3f}"]
        rows.append(row)
    header = ["Target", "doomcut saves", "Recall", "Best simple rule", "It saves", "Recall"]
    note = (
        f"{RECALL}, and the target is the recall that you ask for. Savings are the share of "
        f"{counted(evaluation)} that aborts avoid on held-out episodes{interval}. {SIMPLE_RULE}. "
        "Its limit is set on all the episodes, and its figures are those of that limit."
    )
    if evaluation.unit == "characters" and any(limit.rule == "token_cap" for limit in limits.values()):
        note += " Here the token cap counts characters."
    return Sheet("What aborts would save", header, rows, note)
