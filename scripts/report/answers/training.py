"""Answers for a training job: does the online gate make a gradient of the same quality cheaper?"""

import shlex

from ....calibration.evaluation import Evaluation
from ....calibration.training_forecast import Interval, RuleFigures, RunFigures, TrainingForecast
from ..findings import Sheet
from ..words import limit_label
from .answer import Answer, Lines, call
from .question import Question

WORTHWHILE = 1.05
"""The least gain in variance x tokens for which a change to a training job is worth its trouble."""
ABORTS_WORTHWHILE = 1.03
"""What aborts must earn on top of the baseline. They take no further work, so the estimate alone decides."""
TOO_FEW_EPISODES = 100
TOO_FEW_TASKS = 10
"""With fewer of either, a simulation would only repeat the same few episodes."""

_CANNOT_SAY = "These logs cannot say whether training gets cheaper. Evaluate more steps."
_LABELS = {
    "gate": "doomcut",
    "baseline_only": "doomcut, baseline only",
    "dynamic_sampling": "drop equal groups",
}


def answer_training(evaluation: Evaluation, question: Question) -> Answer:
    forecast = question.training
    assert forecast
    run = forecast.run
    unit = evaluation.unit
    gate = run.gate
    baseline = run.row("baseline_only")
    sheet = _sheet(evaluation, run)
    basis = _basis(evaluation, forecast)
    if gate.gain is None:
        reason = "No group has rollouts with different rewards, so there is no gradient to make cheaper."
        return Answer("These logs cannot say whether training gets cheaper.", [reason, basis], sheet)

    settings = {"recall": forecast.recall, **question.settings}
    aborts_pay = (run.abort_gain or 0) > ABORTS_WORTHWHILE
    baseline_pays = baseline is not None and _pays(baseline.gain, baseline.gain_interval)
    chosen = None
    if forecast.logged.episodes < TOO_FEW_EPISODES:
        headline = _CANNOT_SAY
    elif evaluation.units < TOO_FEW_TASKS:
        headline = "These logs cannot say whether training gets cheaper. Evaluate more tasks."
    elif _pays(gate.gain, gate.gain_interval) and (aborts_pay or not baseline_pays):
        chosen = gate
        source = ", mostly by doomcut's baseline" if (run.baseline_gain or 0) > (run.abort_gain or 0) else ""
        headline = f"Training gets {gate.gain:.2f} times cheaper, in variance x {unit}{source}."
        headline += " Turn aborts on."
    elif baseline and baseline_pays:
        chosen = baseline
        headline = (
            f"Training gets {baseline.gain:.2f} times cheaper, in variance x {unit}. Use doomcut's baseline, "
            "and leave aborts off."
        )
        # In shadow mode the trainers' plugins keep the trainer's own advantages, and so lose the baseline.
        settings["audit_probability"] = 1
    elif max(gate.gain, run.baseline_gain or 0) > WORTHWHILE:
        headline = _CANNOT_SAY
    else:
        headline = "Training does not get cheaper. Leave aborts off."

    reasons = [_effects(evaluation, run), *_shares(run), *_alternatives(evaluation, run), basis]
    lines = _gate_lines(question, settings, aborts=chosen is gate) if chosen else []
    return Answer(headline, reasons, sheet, lines, uses_gate=chosen is not None)


def _pays(gain: float | None, interval: Interval | None) -> bool:
    return gain is not None and interval is not None and gain > WORTHWHILE and interval[0] > 1


def _effects(evaluation: Evaluation, run: RunFigures) -> str:
    gate = run.gate
    if run.first_abort is None:
        return f"The gate aborts nothing in a run of {run.episodes:,} episodes."
    low, high = gate.tokens_interval
    return (
        f"With aborts on, it saves {1 - gate.tokens:.1%} of the generated {evaluation.unit} ({1 - high:.0%} "
        f"to {1 - low:.0%}), and {1 - gate.longest:.1%} of a step's longest episode, for which a synchronous "
        f"trainer waits. The first abort is at episode {run.first_abort:,}."
    )


def _shares(run: RunFigures) -> list[str]:
    if run.abort_gain is None or run.baseline_gain is None:
        return []
    return [
        f"Of doomcut's gain, aborts earn {_with_interval(run.abort_gain, run.abort_gain_interval)}. Its "
        f"baseline, a forecast of the reward before each turn, earns {run.baseline_gain:.2f} without any "
        "abort."
    ]


def _alternatives(evaluation: Evaluation, run: RunFigures) -> list[str]:
    said = []
    limit = min((row for row in run.rows if row.limit is not None), key=lambda row: row.tokens, default=None)
    if limit and limit.recall is not None and limit.tokens < run.gate.tokens:
        harm = f"teaches the policy that {1 - limit.recall:.0%} of its successes are failures"
        if limit.recall > 0.995:
            harm = "cuts hardly any success now, but would keep the policy from learning any past the limit"
        label = _label(evaluation, limit)
        said.append(f"The {label} saves more, {1 - limit.tokens:.1%}, but is biased: it {harm}.")
    dropping = run.row("dynamic_sampling")
    if dropping and run.equal_groups:
        said.append(
            f"Dropping the {run.equal_groups:.0%} of groups with equal rewards spares "
            f"{1 - dropping.learner_tokens:.0%} of the training pass, but no generation."
        )
    return said


def _basis(evaluation: Evaluation, forecast: TrainingForecast) -> str:
    logged = forecast.logged
    order = "in step order" if forecast.has_steps else "dealt into steps at random"
    text = (
        f"The real online gate was replayed from a cold start on your {logged.episodes:,} episodes, {order}."
    )
    if forecast.longer is None:
        return f"{text} Nothing was simulated. For a longer run, give --episodes."
    alone = f"{1 - logged.gate.tokens:.1%} of the {evaluation.unit}"
    if logged.gate.gain is not None:
        alone += f", for a gain of {logged.gate.gain:.2f}"
    return (
        f"{text} There it saves {alone}. The figures above are for a run of {forecast.longer.episodes:,} "
        f"episodes, of which the last {forecast.longer.simulated:,} are simulated from yours: the policy "
        f"stays as it is, and {forecast.revisit_share:.0%} of the groups return to a known task. Give your "
        "run's length with --episodes."
    )


def _gate_lines(question: Question, settings: dict[str, float | str], aborts: bool) -> list[Lines]:
    """Give the setting for the trainer that wrote the logs."""
    why = "" if aborts else ". With `audit_probability` at 1, every episode runs to its end"
    if question.trainer == "verl":
        overrides = [f"+trainer.v1.doomcut.{name}={value}" for name, value in settings.items()]
        return [Lines(f"Add this to verl's command{why}", "sh", shlex.join(overrides))]
    if question.trainer == "TRL":
        text = "from functools import partial\nfrom doomcut.rollout.trainers import trl\n"
        text += f"GRPOTrainer = partial(trl.GRPOTrainer, gate={settings!r})"
        return [Lines(f"Put this in place of your import of TRL's GRPOTrainer{why}", "python", text)]
    if question.trainer == "verifiers":
        text = f'task.stops.doomcut.fn = "doomcut.verifiers:{call("stop", **settings, folder="runs/gate")}"'
        return [Lines(f"Add this to the environment's taskset{why}", "toml", text)]
    if question.trainer == "proxy":
        options = [part for name, value in settings.items() for part in ("--gate", f"{name}={value}")]
        return [
            Lines(f"Add this to your `doomcut serve` command{why}", "sh", shlex.join(["--abort", *options]))
        ]
    text = f"import doomcut\ngate = {call('doomcut.Gate', **settings)}"
    return [Lines(f"Use this gate in your loop, and train on `doomcut.advantages`{why}", "python", text)]


def _label(evaluation: Evaluation, row: RuleFigures) -> str:
    # The forecast's limit is the highest count that may go on, and a user's is the first that may not.
    return _LABELS[row.rule] if row.limit is None else limit_label(evaluation, row.rule, row.limit + 1)


def _with_interval(gain: float | None, interval: Interval | None) -> str:
    if gain is None:
        return "n/a"
    return f"{gain:.2f}" + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else "")


def _sheet(evaluation: Evaluation, run: RunFigures) -> Sheet:
    rows = [
        [
            _label(evaluation, row).replace(" of ", " ").removesuffix(" characters"),
            f"{row.tokens:.2f}",
            f"{row.longest:.2f}",
            _with_interval(row.gain, row.gain_interval),
            "yes" if row.biased else "no",
        ]
        for row in run.rows
    ]
    unit = evaluation.unit
    note = (
        "Each figure is a ratio to plain RLOO. Longest is a step's longest episode. Gain is 1 / (variance x "
        f"{unit}), with a 95% interval: at 2, half the {unit} give an equally steady gradient. It is an "
        "estimate, which takes every token to add equal noise. The limits are set with hindsight, and keep "
        "as many successes as doomcut must. A biased rule changes what is learnt, so its gain is not "
        "comparable."
    )
    title = f"What each rule does to a run of {run.episodes:,} episodes"
    if run.simulated:
        title += f" ({run.simulated:,} of them simulated)"
        note += " The intervals leave out the simulation's own error, which can be several points of saving."
    return Sheet(title, ["Rule", unit.capitalize(), "Longest", "Gain", "Biased"], rows, note)
