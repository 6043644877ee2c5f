"""From an evaluation to an answer: should aborts be turned on, and at what target?"""

from dataclasses import dataclass

import numpy as np

from ...calibration.evaluation import LABELS, SIMPLE_STOPS, TARGETS, Evaluation

WORTHWHILE = 1.05
"""Successes for each token, against a run without aborts, that must remain one standard deviation down."""
ENOUGH_OF_THE_BEST = 0.8
"""The highest target with this share of the best gain is advised, since lost successes bias training."""
FEW_SUCCESSES = 100
AUDITS = 0.1
"""The gate's default, for an evaluation that does not say."""


@dataclass(frozen=True)
class Advice:
    target: float | None
    """None advises against aborts."""
    headline: str
    reasons: list[str]


def advise(evaluation: Evaluation, audit_probability: float | None = None) -> Advice:
    """For the default scorer and the job's method. Audits return their share of the successes and tokens."""
    chances = audit_probability, evaluation.audit_probability, AUDITS
    audit_probability, method = next(each for each in chances if each is not None), evaluation.method
    live = {}
    for target in TARGETS:
        result = evaluation.result(evaluation.default_scorer, evaluation.method, target)
        recall = 1 - (1 - audit_probability) * (1 - np.array(result.recall))
        saved = (1 - audit_probability) * np.array(result.saved) - audit_probability * np.array(
            result.overhead
        )
        live[target] = recall, saved, recall / (1 - saved)
    gains = {at: gain.mean() - 1 for at, (*_, gain) in live.items() if gain.mean() - gain.std() > WORTHWHILE}
    advised = max((at for at in gains if gains[at] >= ENOUGH_OF_THE_BEST * max(gains.values())), default=None)
    target = advised or TARGETS[0]
    recall, saved, gain = live[target]
    audits = f", with {audit_probability:.0%} of the flagged episodes audited," if audit_probability else ""
    reasons = [
        f"With `{method}` at a target of {target:.2f}, a run{audits} should keep {recall.mean():.1%} of its "
        f"successes (± {recall.std():.1%}) and save {saved.mean():.1%} of its {evaluation.cost} tokens "
        f"(± {saved.std():.1%}): {gain.mean():.2f} times the successes for each token.",
        _against_simple_stops(evaluation, target),
    ]
    bands = [(band.recall[method], band) for band in evaluation.bands if band.successes >= 10]
    reasons += [
        f"The losses are uneven: at a target of {TARGETS[0]:.2f}, recall on {band.name} is {kept:.2f}."
        for kept, band in bands
        if kept is not None and kept < TARGETS[0] - 0.1
    ]
    if evaluation.successes < FEW_SUCCESSES:
        reasons.append(f"With only {evaluation.successes} successes, all this is rough. More may change it.")
    if advised:
        episodes = round(evaluation.episodes / (recall + saved - 1).mean())
        reasons.append(
            f"Calibration took {evaluation.episodes:,} episodes without aborts. If they serve nothing else, "
            f"about {episodes:,} gated episodes repay them, and a shorter job is cheaper without a cascade."
        )
        headline = (
            f"Turn aborts on, at a recall target of {advised:.2f}, for a job of over {episodes:,} episodes."
        )
        return Advice(advised, headline, reasons)
    return Advice(None, "Leave aborts off: these episodes show no clear gain.", reasons)


def _against_simple_stops(evaluation: Evaluation, target: float) -> str:
    rows = evaluation.summary().set_index(["scorer", "rule", "target"])
    ours = rows.loc[evaluation.default_scorer, evaluation.method, target]
    stops = {rule: rows.loc["", rule, target] for rule in SIMPLE_STOPS if ("", rule, target) in rows.index}
    best = max(stops, key=lambda rule: stops[rule]["saved_at_target"])
    lead = ours["saved_at_target"] - stops[best]["saved_at_target"]
    verdict = "is ahead of" if lead > 0 else "is behind"
    if abs(lead) <= ours["saved_sd"]:
        verdict = "is within noise of"
    return (
        f"At equal recall and without audits, the cascade {verdict} the best simple stop ({LABELS[best]}): "
        f"{ours['saved_at_target']:.1%} against {stops[best]['saved_at_target']:.1%}."
    )
