"""Successes for each token where few episodes succeed: a gate aimed at that, against the simple rules."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from doomcut import Gate
from doomcut.calibration.evaluation import LABELS
from doomcut.scripts.console import say

from .rare_successes import INVENTED, Agent, Episode, job_of, logged_agents
from .sheets import Sheet, print_sheet


class Result(NamedTuple):
    gain: float
    """Successes for each token, over those of running every episode to its end."""
    recall: float
    saved: float
    first_abort: float
    """The episode's number, or infinity."""


def run_job(gate: Gate, job: Sequence[Episode]) -> Result:
    """Run the episodes one by one. Every token counts, those of the warm-up and the audits too."""
    outcomes = []
    for episode in job:
        session = gate.start(episode.task, episode.visit)
        *turns, last = episode.turns
        if any(session.add(turn.reply, turn.answer, tokens=turn.tokens).stop for turn in turns):
            outcomes.append(session.finish(None))
        else:
            reply = [{"role": "assistant", "content": last.reply}]
            outcomes.append(session.finish(float(episode.success), reply, tokens=last.tokens))
    recall = sum(bool(each.success) for each in outcomes) / sum(each.success for each in job)
    spent = sum(each.tokens for each in outcomes) / sum(turn.tokens for each in job for turn in each.turns)
    aborts = (number for number, each in enumerate(outcomes, 1) if each.aborted)
    return Result(gain=recall / spent, recall=recall, saved=1 - spent, first_abort=next(aborts, np.inf))


def rules_in_hindsight(job: Sequence[Episode]) -> dict[str, float]:
    """Return each simple rule's gain at the limit that is best on these very episodes."""
    tokens = np.array([turn.tokens for episode in job for turn in episode.turns])
    counts: dict[str, list[int]] = {"token_cap": [], "turn_cap": [], "error_count": [], "repeated_action": []}
    ends = []
    for episode in job:
        # A turn runs if the count before it is under the limit, and the first turn always does.
        totals = dict.fromkeys(counts, 0)
        replies = set()
        for number, turn in enumerate(episode.turns):
            for name, total in totals.items():
                counts[name].append(total if number else -1)
            totals["token_cap"] += turn.tokens
            totals["turn_cap"] += 1
            totals["error_count"] += turn.answer.startswith("Error")
            totals["repeated_action"] += turn.reply in replies
            replies.add(turn.reply)
        if episode.success:
            ends.append(len(counts["turn_cap"]) - 1)
    gains = {}
    for name, values in counts.items():
        _, level = np.unique(values, return_inverse=True)
        spent = np.bincount(level, tokens).cumsum()
        kept = np.bincount(level[ends], minlength=len(spent)).cumsum()
        gains[name] = float((kept / spent).max() * tokens.sum() / len(ends))
    return gains


def row_of(agent: Agent, *, repeats: bool, episodes: int, success_rate: float, seeds: int) -> list[str]:
    rules = []
    aimed = []
    default = []
    for seed in range(seeds):
        job = job_of(agent, episodes=episodes, success_rate=success_rate, repeats=repeats, seed=seed)
        if not any(episode.success for episode in job):
            raise ValueError("a job has no success; raise --episodes or --success-rate")
        rules.append(rules_in_hindsight(job))
        aimed.append(run_job(Gate(aim="collection", seed=seed), job))
        if seed == 0:  # it reads nearly every turn, and so takes longest
            default.append(run_job(Gate(seed=seed), job))
    best = np.array([max(each.values()) for each in rules])
    usual_rule = max(rules[0], key=lambda name: sum(each[name] for each in rules))
    gains = np.array([each.gain for each in aimed])
    return [
        agent.name,
        "repeated" if repeats else "new",
        f"{gains.mean():.2f}",
        f"{best.mean():.2f}",
        LABELS[usual_rule],
        f"{(gains / best).min():.2f} to {(gains / best).max():.2f}",
        f"{np.mean([each.recall for each in aimed]):.2f}",
        f"{default[0].gain:.2f}",
        f"{default[0].first_abort:,.0f}",
    ]


def main(
    folder: Annotated[Path | None, typer.Argument(help="Each file of logs in it makes jobs too.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each job.")] = 3,
    episodes: Annotated[int, typer.Option(min=1, help="In each run.")] = 4000,
    success_rate: Annotated[float, typer.Option(min=0.001, max=0.9)] = 0.03,
    only: Annotated[str, typer.Option(help="Run only the jobs whose name holds this.")] = "",
) -> None:
    rows = []
    for agent in chain(INVENTED, logged_agents(folder, only) if folder else ()):
        for repeats in (False, True):
            if only in agent.name and (agent.chances or not repeats):
                rows.append(
                    row_of(agent, repeats=repeats, episodes=episodes, success_rate=success_rate, seeds=seeds)
                )
                say(" | ".join(rows[-1]))
    header = [
        "Job",
        "Tasks",
        "Aimed gate",
        "Best rule",
        "Usually",
        "Gate / rule",
        "Recall",
        "Default gate",
        "Its first abort",
    ]
    note = (
        "Successes for each token, over those without any stops. The gates start cold, and all their tokens "
        "count. Each run's best rule and its limit are chosen in hindsight, and apply from the first "
        "episode. The default gate runs the first seed only."
    )
    title = f"Simulated: {seeds} runs of {episodes:,} episodes, of which {success_rate:.1%} succeed"
    print_sheet(Sheet(title, header, rows, note))
