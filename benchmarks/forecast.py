"""Compares the forecast of training, from the first half of a stored run, with a live gate over all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from doomcut import Gate, Outcome, Session, read_transcripts
from doomcut.calibration.training_forecast import RuleFigures
from doomcut.rollout.forecasting import forecast_training
from doomcut.rollout.forecasting.rules import tally_outcomes, tally_plain
from doomcut.rollout.forecasting.steps import Step, episodes_in, filled_steps, groups_in, logged_steps
from doomcut.rollout.gating.examples import Example, examples_of
from doomcut.rollout.gating.settings import Settings
from doomcut.rollout.transcripts import LoggedEpisode
from doomcut.scripts.commands.questions import promise_of

from .sheets import Sheet, print_sheet

STEP_EPISODES = 32
"""Logs without steps are dealt into steps of about this size, so that even a small set has several."""
POOL_GROUP = 4


class StoredRun(NamedTuple):
    name: str
    steps: list[Step]
    logs: dict[int, LoggedEpisode]
    """The log of each example, by the example's `id`."""


def stored_runs(file: Path) -> Iterator[StoredRun]:
    """Yield the file's own run if it has steps. Otherwise, deal it into one or two runs."""
    logs = [log for log in read_transcripts(file) if log.reward is not None and _has_reply(log)]
    examples = examples_of(logs, Settings().success_at)
    name = file.name.partition(".json")[0]
    by_task: dict[str, list[Example]] = {}
    for example in examples:
        by_task.setdefault(example.outcome.task, []).append(example)
    log_of = {id(example): log for example, log in zip(examples, logs, strict=True)}
    steps = [log.step for log in logs if log.step is not None]
    if len(steps) == len(logs):
        yield StoredRun(name, logged_steps(examples, steps), log_of)
        return

    rng = np.random.default_rng(0)

    def dealt(groups: list[list[Example]]) -> list[Step]:
        return filled_steps([groups[index] for index in rng.permutation(len(groups))], STEP_EPISODES)

    yield StoredRun(f"{name}, dealt", dealt(list(by_task.values())), log_of)
    if len(examples) >= 2 * POOL_GROUP * len(by_task):
        groups = []
        for own in by_task.values():
            parts = max(1, len(own) // POOL_GROUP)
            groups += [own[part::parts] for part in range(parts)]
        yield StoredRun(f"{name}, dealt with revisits", dealt(groups), log_of)


def _has_reply(log: LoggedEpisode) -> bool:
    return any(message["role"] == "assistant" for message in log.messages)


def run_live(run: StoredRun, seed: int) -> list[Outcome]:
    """Show each step's messages to a default gate, as a loop of one's own would. Nothing is replayed."""
    gate = Gate(seed=seed)
    outcomes = []
    for step in run.steps:
        sessions = []
        running = []
        for visit, group in zip(gate.take_visits(len(step)), step, strict=True):
            for example in group:
                session = gate.start(example.outcome.task, visit)
                sessions.append(session)
                running.append(_turns(session, run.logs[id(example)]))
        while running:
            running = [episode for episode in running if next(episode, False)]
        outcomes += [session.example().outcome for session in sessions]
    return outcomes


def _turns(session: Session, log: LoggedEpisode) -> Iterator[bool]:
    """Run one episode, and pause after each turn."""
    replies = [index for index, message in enumerate(log.messages) if message["role"] == "assistant"]
    for next_reply in replies[1:]:
        if session.check(log.messages[:next_reply]).stop:
            session.finish(None)
            return
        yield True
    session.finish(log.reward, log.messages, success=log.success)


def compare(run: StoredRun, seeds: int) -> list[str]:
    """Return the run's row of the table."""
    half = run.steps[: max(1, len(run.steps) // 2)]
    episodes = len(episodes_in(run.steps))
    # Groups are numbered as they were dealt, since two of one task may lie in the same step.
    examples = [replace(each, group=number) for number, group in enumerate(groups_in(half)) for each in group]
    numbers = [number for number, step in enumerate(half) for group in step for _ in group]
    tasks = np.array([each.outcome.task for each in examples])
    promise, _ = promise_of(tasks, groups=np.array([each.group for each in examples]))
    forecast = forecast_training(examples, numbers, Settings(), episodes=episodes, promise=promise)

    plain = tally_plain(run.steps)
    savings = []
    gains = []
    for seed in range(1, seeds + 1):
        live = tally_outcomes(run.steps, run_live(run, seed))
        tokens = live.tokens.sum() / plain.tokens.sum()
        savings.append(1 - tokens)
        gains.append(plain.variance.sum() / live.variance.sum() / tokens)
    gate = forecast.run.gate
    least_tokens, most_tokens = gate.tokens_interval
    return [
        run.name,
        f"{episodes:,}",
        f"{100 * (1 - forecast.logged.gate.tokens):.1f}",
        _with_range(100 * (1 - gate.tokens), [100 * (1 - most_tokens), 100 * (1 - least_tokens)], ".1f"),
        _with_range(100 * float(np.mean(savings)), [100 * each for each in savings], ".1f"),
        f"{100 * (1 - gate.tokens - np.mean(savings)):+.1f}",
        _gain(gate),
        _with_range(float(np.mean(gains)), gains, ".2f"),
    ]


def _gain(gate: RuleFigures) -> str:
    return _with_range(gate.gain, gate.gain_interval, ".2f") if gate.gain and gate.gain_interval else ""


def _with_range(value: float, values: Sequence[float], form: str) -> str:
    return f"{value:{form}} ({min(values):{form}} to {max(values):{form}})"


def main(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Files of logs. Each is one job.", show_default=False)
    ] = None,
    tiny_policy: Annotated[
        Path | None,
        typer.Option(help="Also train the tiny policy without a gate, and keep its logs in this folder."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Live gates for each job, with different draws.")] = 3,
) -> None:
    """Measure how well `evaluate` forecasts what a gate saves in training.

    The forecast sees the first half of a stored run, and is for a run of the whole length. A live gate then
    reads all the real episodes. Logs without steps are dealt into steps in a random order of tasks.
    """
    files = list(files or ())
    if tiny_policy:
        from .rl.logged import logged_run  # it loads torch

        files.append(logged_run(tiny_policy))
    if not files:
        raise ValueError("name some files of logs, or give --tiny-policy")
    rows = [compare(run, seeds) for file in files for run in stored_runs(file)]
    header = ["Job", "Episodes", "First half", "Forecast", "Live", "Error", "Forecast gain", "Live gain"]
    note = (
        "The first half is the replay alone, with no simulation. A forecast has its 95% interval, and a live "
        "figure its range over the seeds. The gain is plain RLOO's variance times tokens over the gate's."
    )
    print_sheet(Sheet("Percent of the generated tokens saved in training", header, rows, note))
