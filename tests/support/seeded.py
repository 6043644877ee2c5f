"""Seeded, made-up episodes that run through gates by documented calls alone, and a recording of the results.

A recording has three parts, so that a deliberate change to one cannot hide an accident in another:

- `behaviour`: decisions, outcomes, advantages and replays.
- `reasons`: the wording of each decision.
- `metrics`: what `Gate.metrics` gives.

To record a part anew, run `python tests/support/seeded.py PART`, and say in the commit why it changed.
"""

import json
import lzma
import math
import random
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pandas as pd

import doomcut
from doomcut.calibration import calibrate, read_scores
from doomcut.rollout.gating.background import inline

FOLDER = Path(__file__).parents[1] / "stored" / "seeded"
PARTS = ("behaviour", "reasons", "metrics")
OUTCOME_FIELDS = (
    "turns",
    "reward",
    "success",
    "aborted",
    "flag_turn",
    "audit_probability",
    "predicted_reward",
    "tokens",
    "counted",
    "forecasts",
    "variances",
    "chances",
    "skip_below",
    "skip_draw",
    "within_groups",
    "group_weight",
    "weight",
    "turn_weights",
    "corrected_reward",
)
REPLAY_FIELDS = ("episodes", "successes", "aborted", "recall", "recall_interval", "saved_fraction")
# Fits end at slightly different points with other processors and versions of the numerical libraries.
TOLERANCE = 2e-3


@dataclass
class Script:
    """An episode as it goes if nothing stops it. `signals` has a dict for each turn."""

    task: str
    reward: float | None
    messages: list[dict]
    signals: list[dict]


def made_up(rng, task, success_rate=0.45, graded=False, signals=False, usage=True):
    """Failures tend to run for longer, to meet more errors, and to use other words."""
    wins = rng.random() < success_rate
    turns = rng.randint(2, 5) if wins else rng.randint(4, 7)
    script = Script(task=task, reward=float(wins), messages=[{"role": "user", "content": task}], signals=[])
    if graded:
        script.reward = rng.uniform(2, 3) if wins else rng.uniform(-1, 1.5)
    for _ in range(turns):
        tokens = rng.randint(5, 30)
        reply = {"role": "assistant", "content": f"open door {rng.randint(1, 9)}"}
        if usage:
            reply["usage"] = {"completion_tokens": tokens}
        answer = "The room is sunny." if rng.random() < (0.7 if wins else 0.3) else "The room is murky."
        if rng.random() < (0.08 if wins else 0.55):
            answer = "Error: no such door"
        script.messages += [reply, {"role": "user", "content": answer}]
        script.signals.append(made_up_signals(rng, wins, tokens) if signals else {})
    return script


def made_up_signals(rng, wins, tokens):
    noise = [rng.gauss(0, 1) for _ in range(6)]
    informative = [rng.gauss(1.2 * wins, 1) for _ in range(6)]
    return {
        "tokens": tokens,
        "logprobs": [-rng.random() * (1 if wins else 1.2) for _ in range(tokens)],
        "activation": {1: noise, 2: informative},
        "critic": rng.gauss(wins, 1.5),
    }


class Recording:
    """For each part, a dict from a field's name to its values in the order in which they were seen."""

    def __init__(self):
        self.parts = {part: defaultdict(list) for part in PARTS}

    def add(self, field, value):
        self.parts["behaviour"][field].append(value)

    def episode(self, decisions, outcome):
        for name in ("score", "flagged", "stop"):
            self.add(f"decision.{name}", [getattr(decision, name) for decision in decisions])
        for name in OUTCOME_FIELDS:
            self.add(f"outcome.{name}", getattr(outcome, name))
        # Scores are compared apart and with a tolerance, which their rounded text would defeat.
        reasons = [re.sub(r"\d+\.\d+", "#", decision.reason) for decision in decisions]
        self.parts["reasons"]["decision.reason"].append(reasons)

    def group(self, outcomes):
        for row in doomcut.advantages(outcomes):
            self.add("advantages", row)

    def metrics(self, gate):
        for name, value in gate.metrics().items():
            self.parts["metrics"][name].append(value)

    def replay(self, result):
        for name in REPLAY_FIELDS:
            self.add(f"replay.{name}", getattr(result, name))


def steps(session, script, recording, outcomes):
    """Runs one episode, and yields after each decision so that episodes can be interleaved."""
    decisions = []
    messages = script.messages[:1]
    for turn, signals in enumerate(script.signals[:-1], 1):
        if decisions and decisions[-1].stop:
            break
        messages = script.messages[: 2 * turn + 1]
        decisions.append(session.check(messages, **signals))
        yield
    if decisions[-1].stop:
        outcome = session.finish(None)
    else:
        outcome = session.finish(script.reward, script.messages, **script.signals[-1])
    recording.episode(decisions, outcome)
    outcomes.append(outcome)


def run_alone(gate, scripts, recording):
    """Runs one episode at a time, in no group."""
    for script in scripts:
        outcomes = []
        list(steps(gate.start(script.task), script, recording, outcomes))
        recording.group(outcomes)
    recording.metrics(gate)


def run_groups(gate, groups, recording, first_visit=0, asks=False):
    """Starts the episodes of each group together, and runs them one after another."""
    for visit, scripts in enumerate(groups, first_visit):
        if asks:
            recording.add("wants", gate.wants(scripts[0].task, visit))
            if not gate.wants(scripts[0].task, visit):
                continue
        sessions = [gate.start(script.task, visit=visit) for script in scripts]
        outcomes = []
        for session, script in zip(sessions, scripts, strict=True):
            list(steps(session, script, recording, outcomes))
        recording.group(outcomes)
    recording.metrics(gate)


def made_up_groups(rng, count, **options):
    """Groups of four go round twelve tasks, of which a third always fail."""
    groups = []
    for visit in range(count):
        task = visit % 12
        rate = (0, 0.5, 0.8)[task % 3]
        groups.append([made_up(rng, f"task {task}", success_rate=rate, **options) for _ in range(4)])
    return groups


def default(recording, rng):
    gate = doomcut.Gate(spawn=inline, seed=0)
    for _ in range(3):
        scripts = [made_up(rng, f"task {rng.randint(0, 99)}", usage=False) for _ in range(150)]
        run_alone(gate, scripts, recording)
    recording.replay(gate.replay(made_up_logs(rng, 60, usage=False)))


def in_groups(recording, rng, asks=False, graded=False, signals=False, **settings):
    gate = doomcut.Gate(spawn=inline, recall=0.8, seed=3, **settings)
    groups = made_up_groups(rng, 80, graded=graded, signals=signals)
    run_groups(gate, groups[:40], recording, asks=asks)
    run_groups(gate, groups[40:], recording, first_visit=40, asks=asks)


def resumed(recording, rng):
    """The window is small, so the gate settles on one layer, and refits after it is loaded."""
    gate = doomcut.Gate(spawn=inline, recall=0.8, guarantee="expected", window=96, refit_every=64, seed=0)
    groups = made_up_groups(rng, 60, signals=True)
    run_groups(gate, groups[:40], recording)
    with tempfile.TemporaryDirectory() as folder:
        gate.save(folder)
        gate = doomcut.Gate.load(folder, spawn=inline)
    run_groups(gate, groups[40:], recording, first_visit=40)


def interleaved(recording, rng):
    """Up to twelve episodes run at once, and take their turns in a random order. A few end in an error."""
    gate = doomcut.Gate(spawn=inline, recall=0.75, seed=5)
    groups = made_up_groups(rng, 100)
    outcomes = [[] for _ in groups]
    waiting = [(visit, sample) for visit in range(len(groups)) for sample in range(4)]
    running = []
    while waiting or running:
        if waiting and len(running) < 12:
            visit, sample = waiting.pop(0)
            script = groups[visit][sample]
            if rng.random() < 0.03:
                script.reward = None
            session = gate.start(script.task, visit=visit, sample=sample)
            running.append(steps(session, script, recording, outcomes[visit]))
            continue
        chosen = rng.choice(running)
        if next(chosen, "ended") == "ended":
            running.remove(chosen)
    for group in outcomes:
        recording.group(group)
    recording.metrics(gate)


def made_up_logs(rng, count, tasks=1000, **options):
    scripts = [made_up(rng, f"task {rng.randrange(tasks)}", **options) for _ in range(count)]
    return [{"task": script.task, "reward": script.reward, "messages": script.messages} for script in scripts]


def frozen(recording, rng, tasks=1000, **options):
    gate = doomcut.Gate.fit(
        made_up_logs(rng, 300, tasks=tasks), recall=0.8, audit_probability=0.3, seed=0, **options
    )
    recording.replay(gate.replay(made_up_logs(rng, 100, tasks=tasks)))
    run_groups(gate, made_up_groups(rng, 15), recording)


def scored_script(rng, task):
    script = made_up(rng, task)
    for turn, signals in enumerate(script.signals, 1):
        signals["tokens"] = rng.randint(5, 30)
        signals["score"] = round(rng.gauss(-0.6 * turn * script.reward, 1), 4)
    return script


def score_table(rng, count):
    rows = []
    for episode in range(count):
        script = scored_script(rng, f"task {episode}")
        for turn, signals in enumerate(script.signals, 1):
            row = {"task": script.task, "episode": episode, "round": turn, "success": int(script.reward)}
            rows.append(row | signals)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "scores.csv"
        pd.DataFrame(rows).to_csv(path, index=False)
        return read_scores(path)


def from_table(recording, rng, method):
    cascade = calibrate(score_table(rng, 300), recall=0.8, method=method)
    recording.replay(cascade.replay(score_table(rng, 100)))
    scripts = [scored_script(rng, f"new task {number}") for number in range(60)]
    for script in scripts:
        watch = cascade.watch()
        recording.add("watch", [watch.should_abort(turn["score"], turn["tokens"]) for turn in script.signals])
    run_alone(doomcut.Gate.load(cascade, audit_probability=0.3, seed=0), scripts, recording)


SCENARIOS = {
    "default": default,
    "one_coin": partial(in_groups, stopping="one_coin", baseline="group"),
    "steered": partial(in_groups, guarantee="expected"),
    "wants": partial(in_groups, asks=True),
    "graded": partial(in_groups, graded=True, success_at=2.0, cost="total"),
    "signals": partial(in_groups, signals=True),
    "shadow": partial(in_groups, mode="shadow"),
    "resumed": resumed,
    "interleaved": interleaved,
    "frozen_expected": partial(frozen, method="expected"),
    "frozen_certified": partial(frozen, method="certified"),
    "frozen_paper": partial(frozen, method="paper"),
    "frozen_pool": partial(frozen, tasks=12, promise="pool"),
    "table_expected": partial(from_table, method="expected"),
    "table_paper": partial(from_table, method="paper"),
}


@cache
def record(scenario):
    """Runs a scenario, and returns each part as it would be read from JSON."""
    recording = Recording()
    SCENARIOS[scenario](recording, random.Random(scenario))
    return rounded(recording.parts)


def rounded(values):
    return json.loads(json.dumps(values), parse_float=lambda text: round(float(text), 4))


@cache
def read(part):
    return json.loads(lzma.decompress((FOLDER / f"{part}.json.xz").read_bytes()))


def write(part):
    text = json.dumps({scenario: record(scenario)[part] for scenario in SCENARIOS}, separators=(",", ":"))
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{part}.json.xz").write_bytes(lzma.compress(text.encode()))


def alike(found, recorded):
    if isinstance(found, list) and isinstance(recorded, list):
        return len(found) == len(recorded) and all(map(alike, found, recorded))
    if isinstance(found, int | float) and isinstance(recorded, float):
        return math.isclose(found, recorded, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return found == recorded


def differences(found, recorded):
    """Describes the first difference in each recorded field, earliest first. New fields may appear."""
    firsts = []
    for field, values in recorded.items():
        now = found.get(field, [])
        if len(now) != len(values):
            firsts.append((math.inf, f"{field} has {len(now)} values, but had {len(values)}"))
            continue
        wrong = [index for index, value in enumerate(values) if not alike(now[index], value)]
        if wrong:
            index = wrong[0]
            text = f"{field}[{index}] is {now[index]}, but was {values[index]}"
            firsts.append((index, f"{text} ({len(wrong)} of {len(values)} differ)"))
    firsts.sort(key=lambda first: first[0])
    return [text for _, text in firsts]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name not in PARTS:
            sys.exit(f"the parts are {', '.join(PARTS)}")
        write(name)
