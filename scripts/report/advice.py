"""## The recommendation

Each rule is judged by its gain in successes per token, `recall / (1 - saved)`. For doomcut, that allows for
audits: flagged episodes (those that look doomed) that are drawn at random to run on. Their share is the run's
`gate.audit_probability`, or else 0.1.

A target qualifies if its mean gain, less one standard deviation, exceeds 1.05. Since lost successes bias
training, the choice is the highest target with at least 80% of the best improvement.

- **Turn aborts on:** doomcut qualifies, and no simple rule does as well.
- **Set a cap or a limit:** a simple rule qualifies, and doomcut does not, or leads it by under 2 points in
  tokens saved minus successes lost.
- **Leave aborts off:** neither qualifies. If under a quarter of the episodes have a second turn, it suggests
  `gate.every_tokens`, which also checks inside a long reply.

For a run or a table, it also gives the job size that repays the N episodes collected to calibrate:
`N / (recall + saved - 1)`. If you train on those anyway, a shorter job gains too.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...calibration.calibrate import MORE_DECISIONS
from ...calibration.evaluation import LABELS, SIMPLE_STOPS, TARGETS, Evaluation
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
        " An error is an action that the environment rejects. In logs, it is an answer with words such as "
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


def advise(evaluation: Evaluation, audit_probability: float | None = None) -> Advice:
    """For the default scorer and the job's method. Audits return their share of the successes and tokens."""
    if not (going_on := evaluation.aucs[0].alive if evaluation.aucs else 0):
        reason = (
            f"Every episode ends after one reply, so more of them would change nothing. {MORE_DECISIONS}."
        )
        return Advice(None, "Leave aborts off: the gate had no chance to act.", [reason])
    chances = audit_probability, evaluation.audit_probability, AUDITS
    audit_probability = next(each for each in chances if each is not None)
    rows = evaluation.summary().set_index(["scorer", "rule", "target"])
    stops = [rule for rule in SIMPLE_STOPS if ("", rule, TARGETS[0]) in rows.index]
    best = {at: max(stops, key=lambda rule: rows.at[("", rule, at), "saved"]) for at in TARGETS}
    gate = {
        at: _live(evaluation, evaluation.default_scorer, evaluation.method, at, audit_probability)
        for at in TARGETS
    }
    simple = {at: _live(evaluation, "", best[at], at, 0) for at in TARGETS}
    advised, capped = _target(gate), _target(simple)
    target = advised or capped or TARGETS[0]

    recall, saved, gain = gate[target]
    method = "At" if evaluation.method == "expected" else f"With the method `{evaluation.method}`, at"
    audits = (
        f" That allows for audits: {audit_probability:.0%} of the flagged episodes (those that look doomed) "
        "are drawn at random and run on, to measure what aborts cost."
    )
    reasons = [
        f"{method} a recall target of {target:.2f}, a job with doomcut should keep {recall.mean():.1%} of "
        f"its successes (± {recall.std():.1%}) and save {saved.mean():.1%} of its {counted(evaluation)} (± "
        f"{saved.std():.1%}), for {gain.mean():.2f} times the successes per "
        f"{evaluation.unit.removesuffix('s')}.{audits if audit_probability else ''}",
        _against(evaluation, rows, best[capped or target], capped or target),
        *_better_method(evaluation, rows, target),
        *_cautions(evaluation),
    ]
    sheet = _sheet(evaluation, rows, best)
    if capped and (not advised or _net(gate[advised]) - _net(simple[capped]) < LEAST_LEAD):
        (recall, saved, _), (setting, condition) = simple[capped], _SETTINGS[rule := best[capped]]
        if (limit := evaluation.result("", rule, capped).limit) is not None:  # format version 1 has none
            setting = setting.format(limit=limit, unit=" characters" * (evaluation.unit == "characters"))
            how = [
                f"Start no new turn once an episode has {condition}. That keeps {recall.mean():.1%} of the "
                f"successes, and saves {saved.mean():.1%} of the {evaluation.unit}.{_CAVEATS.get(rule, '')}",
                "In training, such a rule biases the gradient against the successes that it cuts, and goes "
                "stale as the policy changes. doomcut corrects both, but saves less while it does.",
            ]
            if advised:
                lead = f"{100 * LEAST_LEAD:g} points"
                how.insert(1, f"In savings minus lost successes, doomcut does not beat this by {lead}.")
            return Advice(None, f"Set {setting}: you do not need doomcut for this job.", how + reasons, sheet)
    if not advised and going_on < FEW_GO_ON:
        reason = f"Only {going_on:.1%} of the episodes go on after their first reply. {MORE_DECISIONS}."
        return Advice(None, "Leave aborts off: the gate had little chance to act.", [reason, *reasons], sheet)
    if not advised:
        return Advice(None, "Leave aborts off: these episodes show no clear gain.", reasons, sheet)
    headline = f"Turn aborts on, at a recall target of {advised:.2f}"
    if not evaluation.notes:  # a user's logs are paid for already
        episodes = round(evaluation.episodes / (recall + saved - 1).mean())
        headline += f", for a job of over {episodes:,} episodes"
        reasons.append(
            f"Calibration took {evaluation.episodes:,} episodes without aborts. If you have no other use for "
            f"them, it takes about {episodes:,} episodes with aborts to repay them, and a shorter job is "
            "cheaper without doomcut."
        )
    return Advice(advised, f"{headline}.", reasons, sheet)


Live = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each split: the recall, the saving, and the successes for each token against a run without aborts."""


def _live(evaluation: Evaluation, scorer: str, rule: str, target: float, audits: float) -> Live:
    result = evaluation.result(scorer, rule, target)
    recall = 1 - (1 - audits) * (1 - np.array(result.recall))
    saved = (1 - audits) * np.array(result.saved) - audits * np.array(result.overhead)
    return recall, saved, recall / (1 - saved).clip(1e-9)


def _target(live: dict[float, Live]) -> float | None:
    gains = {at: gain.mean() - 1 for at, (*_, gain) in live.items() if gain.mean() - gain.std() > WORTHWHILE}
    return max((at for at in gains if gains[at] >= ENOUGH_OF_THE_BEST * max(gains.values())), default=None)


def _net(live: Live) -> float:
    return float(np.mean(live[0] + live[1] - 1))


def _against(evaluation: Evaluation, rows: pd.DataFrame, rule: str, target: float) -> str:
    """At the recall that the rule really has, since no one can set a limit between two whole numbers."""
    theirs, scorer = rows.loc["", rule, target], evaluation.default_scorer
    ours = evaluation.saved_at(scorer, evaluation.method, theirs["recall"])
    verdict = "is ahead of" if ours > theirs["saved"] else "is behind"
    if abs(ours - theirs["saved"]) <= rows.at[(scorer, evaluation.method, target), "saved_sd"]:
        verdict = "is within noise of"
    return (
        f"At an equal recall of {theirs['recall']:.3f} and without audits, doomcut {verdict} the best "
        f"simple rule ({LABELS[rule]}): it saves {ours:.1%} against {theirs['saved']:.1%}."
    )


def _better_method(evaluation: Evaluation, rows: pd.DataFrame, target: float) -> list[str]:
    """Where evidence builds up slowly, a threshold for each turn can wait for it, and ours cannot."""
    ours, theirs = ((evaluation.default_scorer, rule, target) for rule in (evaluation.method, "paper"))
    if theirs not in rows.index:
        return []
    saved, spread = rows.loc[[ours, theirs], ["saved_at_target", "saved_sd"]].to_numpy().T
    if saved[1] - saved[0] <= max(LEAST_LEAD, *spread):
        return []
    return [
        f"On these episodes the method of Ruan et al. saves more at a recall of {target:.2f}: {saved[1]:.1%} "
        f"against {saved[0]:.1%}. Try --method paper, which is for a fixed policy and has no guarantee."
    ]


def _cautions(evaluation: Evaluation) -> list[str]:
    bands = [(band.recall[evaluation.method], band) for band in evaluation.bands if band.successes >= 10]
    cautions = [
        f"doomcut's losses are uneven: at a target of {TARGETS[0]:.2f}, recall on "
        f"{band_label(evaluation, band.name)} is only {kept:.2f}."
        for kept, band in bands
        if kept is not None and kept < TARGETS[0] - 0.1
    ]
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


def _sheet(evaluation: Evaluation, rows: pd.DataFrame, best: dict[float, str]) -> Sheet:
    def saving(row: pd.Series) -> list[str]:
        interval = " ({saved_low:.0%}-{saved_high:.0%})" if evaluation.splits > 1 else ""
        return [("{saved:.1%}" + interval).format(**row), f"{row['recall']:.3f}"]

    cells = []
    for target, rule in best.items():
        limit = evaluation.result("", rule, target).limit
        ours, theirs = (
            rows.loc[evaluation.default_scorer, evaluation.method, target],
            rows.loc["", rule, target],
        )
        name = LABELS[rule] + ("" if limit is None else f" {limit:,}")
        cells.append([f"{target:.2f}", *saving(ours), name, *saving(theirs)])
    header = ["Target", "doomcut saves", "Recall", "Best simple rule", "It saves", "Recall"]
    note = (
        f"{RECALL}, and the target is the recall that you ask for. Savings are the share of "
        f"{counted(evaluation)} that aborts avoid on held-out episodes"
        f"{', with a 95% interval' if evaluation.splits > 1 else ''}. {SIMPLE_RULE}."
    )
    if evaluation.unit == "characters" and "token_cap" in best.values():
        note += " Here the token cap counts characters."
    return Sheet("What aborts would save", header, cells, note)
