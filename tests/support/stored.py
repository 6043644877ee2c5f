"""What is read from the files in `tests/stored/ac65938`, by documented calls alone.

That release ran these functions too, and its results are in the folder's `expected.json`. They must be called
from a copy of the folder, since the files name their models by relative paths.
"""

import random
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np

import doomcut
from doomcut.calibration import Cascade
from doomcut.rollout import read_episodes

from . import seeded

LIVE_FIELDS = (
    "decision.score",
    "decision.stop",
    "outcome.flag_turn",
    "outcome.corrected_reward",
    "advantages",
)
EPISODE_FIELDS = (
    "stop_reason",
    "reward",
    "success",
    "first_observation",
    "token_ids",
    "layers",
    "activations",
    "scores",
    "flag_round",
    "audit_probability",
    "predicted_reward",
    "gate_seconds",
    "observer_tokens",
    "attempts",
    "seconds",
    "unit",
    "calls",
    "turns",
    "generated_tokens",
    "prefilled_tokens",
    "audited",
    "audit_weight",
)
TURN_FIELDS = ("start", "logprobs", "action", "observation", "status", "reward")
SPEC_FIELDS = ("task", "visit", "sample", "seed", "phase")
TOTALS = (
    "episodes/total",
    "episodes/succeeded",
    "episodes/aborted",
    "episodes/audited",
    "tokens/generated",
    "audits/succeeded",
    "gate/decisions",
    "gate/fits",
    "saved/tokens_estimated",
    "success/rate_estimated",
    "recall/bound",
    "reward/mean_estimated",
    "payoff/net_gain_estimated",
)


def checksum(value):
    """One number that changes with any part of a value."""
    if isinstance(value, str):
        return zlib.crc32(value.encode()) % 1000
    if isinstance(value, list | tuple | np.ndarray):
        return sum(checksum(part) for part in value)
    return -1 if value is None else abs(float(value))


def read_run(folder):
    totals = defaultdict(float)
    for episode in read_episodes(folder):
        totals["episodes"] += 1
        for name in EPISODE_FIELDS:
            totals[name] += checksum(getattr(episode, name))
        for name in SPEC_FIELDS:
            totals[f"spec.{name}"] += checksum(getattr(episode.spec, name))
        for name in TURN_FIELDS:
            totals[f"steps.{name}"] += checksum([getattr(turn, name) for turn in episode.steps])
    return {name: [total] for name, total in totals.items()}


def script_of(episode):
    """A collected episode, as a loop of one's own would pass it to a gate."""
    messages = [{"role": "user", "content": episode.first_observation}]
    signals = []
    for turn, states in zip(episode.steps, episode.activations, strict=True):
        messages.append({"role": "assistant", "content": turn.action or ""})
        messages.append({"role": "user", "content": turn.observation})
        activation = dict(zip(episode.layers, states, strict=True))
        signals.append({"logprobs": turn.logprobs, "activation": activation, "error": turn.wasted})
    return seeded.Script(task=episode.spec.task, reward=episode.reward, messages=messages, signals=signals)


def fresh_episodes():
    """No cascade was calibrated on these. One that was would lie on the threshold, where rounding decides."""
    return list(read_episodes("jobs/collect_shadow"))


def as_read(recording):
    found = recording.parts["behaviour"]
    return {name: found[name] for name in found if name in LIVE_FIELDS or name.startswith("replay.")}


def read_cascade(path):
    """Its replay, and its decisions in a live gate."""
    name = Path(path).stem
    rng = random.Random(name)
    recording = seeded.Recording()
    gate = doomcut.Gate.load(path, audit_probability=0.3)
    needs_judge = name in ("judge", "logs_judge", "auditor")
    if name.startswith("table"):
        recording.replay(Cascade.load(path).replay(seeded.score_table(rng, 60)))
        scripts = [seeded.scored_script(rng, f"new task {number}") for number in range(12)]
    elif name.startswith("logs"):
        if not needs_judge:
            recording.replay(gate.replay(seeded.made_up_logs(rng, 60)))
        scripts = [seeded.made_up(rng, f"new task {number}") for number in range(12)]
    else:
        if not needs_judge:
            recording.replay(gate.replay(fresh_episodes()))
        scripts = [script_of(episode) for episode in fresh_episodes()[:12]]
    if needs_judge:
        for script in scripts:
            for signals in script.signals:
                signals["judge"] = rng.gauss(0.05, 0.02)  # the tiny judges answer in this range
    seeded.run_alone(gate, scripts, recording)
    return as_read(recording)


def totals(gate):
    metrics = gate.metrics()
    return {name: [metrics[name]] for name in TOTALS}


def more_groups(folder, count):
    """Episodes like those that the gate in this folder has seen."""
    name = Path(folder).name
    if name.startswith("training"):
        scripts = [script_of(episode) for episode in fresh_episodes()]
        return [[scripts[visit % len(scripts)]] * 4 for visit in range(count)]
    signals = name in ("online_signals", "online_both")
    return seeded.made_up_groups(random.Random(f"more {name}"), count, signals=signals)


def read_gate(folder):
    """Its totals, and its decisions on a few more groups: too few for a refit."""
    gate = doomcut.Gate.load(folder)
    before = totals(gate)
    recording = seeded.Recording()
    seeded.run_groups(gate, more_groups(folder, 4), recording, first_visit=1000)
    return before | as_read(recording)


def read_judge(folder):
    from doomcut.rollout.agent.trained_judge import TrainedJudge

    messages = seeded.made_up(random.Random(0), "task", success_rate=0).messages
    read = TrainedJudge.load(folder).follow()
    return [read(messages[:end]) for end in range(3, len(messages) + 1, 2)]
