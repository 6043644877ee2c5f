"""What the terminal and the report call each scorer, method and promise, and how they explain each term."""

from collections.abc import Iterable

from ...calibration import Cascade
from ...calibration.evaluation import LABELS, SIMPLE_STOPS, Evaluation

RECALL = "Recall is the share of would-be successes that are kept"
SIMPLE_RULE = "A simple rule stops an episode at a fixed count of tokens, turns, errors or repeated actions"
PROMISES = {"new_tasks": "tasks that it has not seen", "pool": "a job that repeats the same tasks"}

_SCORERS = {
    "default": ("doomcut's scorer", "The one that doomcut would use, fitted afresh in each split."),
    "scores": ("your scores", "The column `score` of your table."),
    "combined": (
        "all signals",
        "Reads the wording, the behaviour, the task's history and any hidden state (--scorer combined).",
    ),
    "behaviour": ("no hidden states", "Reads none of the policy's hidden states (--scorer behaviour)."),
    "stack": (
        "probe of Ruan et al.",
        "Reads a probe's score and four counts, as published (--scorer stack).",
    ),
    "judge": ("fine-tuned judge", "Also reads a second language model, trained on your episodes (--judge)."),
    # Only stored evaluations have these.
    "probe": ("hidden-state probe", "Reads one of the policy's hidden states."),
    "both": ("probe and behaviour", "Reads a probe's score and the behaviour counts."),
    "auditor": ("judge model", "A second language model that reads the episode, without training."),
}


def scorer_label(name: str) -> str:
    if name.startswith("layer "):
        return f"probe on {name}"
    return _SCORERS[name][0] if name in _SCORERS else name


def scorer_terms(names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    terms = dict(_SCORERS[name] for name in names if name in _SCORERS)
    if any(name.startswith("layer ") for name in names):
        terms["probe on layer N"] = "Reads the policy's hidden state at that layer alone."
    return terms


def rule_terms(evaluation: Evaluation, rules: list[str]) -> dict[str, str]:
    """Explain each rule's label. The simple rules share one entry."""
    meanings = {
        "expected": "Meets the target on average (--method expected).",
        "certified": f"Meets the target with probability {1 - evaluation.delta:g} (--method certified).",
        "paper": 'The method of "Doomed from the Start", with a threshold for each turn (--method paper).',
        "single_gate": "Their method, aborting at only its best turn.",
        "uniform": "Their method, with the same recall asked of every turn.",
        "oracle": "Knows the outcome, and stops every failure after its first turn, but no success.",
    }
    simple = ", ".join(LABELS[rule] for rule in rules if rule in SIMPLE_STOPS)
    terms = {}
    for rule in rules:
        if rule in SIMPLE_STOPS:
            terms[simple] = "Simple rules, which stop an episode once that count reaches a limit."
        else:
            terms[LABELS[rule]] = meanings[rule]
    return terms


def counted(evaluation: Evaluation) -> str:
    """Name what a saving is a share of."""
    which = "generated" if evaluation.cost == "generated" else "generated and prompt"
    return f"{which} {evaluation.unit}"


def limit_label(evaluation: Evaluation, rule: str, count: int) -> str:
    in_characters = rule == "token_cap" and evaluation.unit == "characters"
    return f"{LABELS[rule]} of {count:,}" + (" characters" if in_characters else "")


def other_questions(purpose: str) -> str:
    questions = {
        "training": "does training get cheaper?",
        "collection": "most successes per token",
        "evaluation": "the error of a success rate",
    }
    others = " or ".join(f"--for {name} ({asks})" for name, asks in questions.items() if name != purpose)
    return f"For another job, give `doomcut evaluate` {others}."


def aim(cascade: Cascade) -> str:
    how = {
        "expected": "on average",
        "certified": f"with probability {1 - (cascade.delta or 0):g}",
        "paper": "by the method of Ruan et al., which has no guarantee",
    }
    return (
        f"It aims to keep {100 * cascade.recall:g}% of would-be successes (a recall of {cascade.recall:g}), "
        f"{how[cascade.method]}, for {PROMISES[cascade.promise]} (--method {cascade.method}, --promise "
        f"{cascade.promise})."
    )
