"""Times TRL's real trainers against a stand-in server that has a GPU's costs."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from doomcut import read_transcripts
from doomcut.rollout.gating.examples import examples_of
from doomcut.scripts.console import say

from .pool import plain_rloo
from .pool_job import Group, simulate_passes
from .sheets import Sheet, print_sheet
from .timed.agent import Job
from .timed.arms import Arm, Result, run

SPARE_PASSES = 4
"""A gate runs some tasks more often than the others, and they must not run out of episodes."""


def main(
    file: Annotated[Path, typer.Argument(help="A file of logs, with several rollouts of each task.")],
    tasks: Annotated[int, typer.Option(min=8, help="The size of the pool.")] = 40,
    passes: Annotated[int, typer.Option(min=1, help="Passes over the pool.")] = 6,
    pass_seconds: Annotated[
        float, typer.Option(min=0, help="The time of one of the server's passes.")
    ] = 0.02,
    seed: Annotated[int, typer.Option(help="It chooses the tasks and their episodes.")] = 0,
    cap: Annotated[
        int | None, typer.Option(min=1, help="The control's cap on turns. Default: the best in hindsight.")
    ] = None,
    synchronous: Annotated[bool, typer.Option(help="Whether to time `GRPOTrainer` too.")] = True,
) -> None:
    """Simulate a training job, and compare the time to a gradient of the same quality.

    The policy does not change. The server's pass takes the same time however many replies it serves.
    """
    examples = examples_of(list(read_transcripts(file)), success_at=1.0)
    simulated = simulate_passes(examples, tasks=tasks, passes=passes + SPARE_PASSES, seed=seed)
    groups = [group for one_pass in simulated for group in one_pass]
    cap = cap or best_turn_cap(groups)
    lengths = [len(episode.tokens) for group in groups for episode in group.episodes if episode.success]
    say(f"A cap of {cap} turns keeps {np.mean(np.less_equal(lengths, cap)):.0%} of the successes.")
    arms = {
        "Asynchronous": Arm(is_async=True),
        f"That, with a cap of {cap} turns": Arm(is_async=True, turn_cap=cap),
        "That, with doomcut": Arm(is_async=True, is_gated=True),
    }
    waiting_arms = {}
    if synchronous:
        waiting_arms = {
            "Synchronous": Arm(is_async=False),
            f"The same, with a cap of {cap} turns": Arm(is_async=False, turn_cap=cap),
            "The same, with doomcut": Arm(is_async=False, is_gated=True),
        }

    # The synchronous arms spend nearly all their time waiting for the server, so they run beside the others.
    spawn = multiprocessing.get_context("spawn")
    options = {"passes": passes, "pass_seconds": pass_seconds}
    with ProcessPoolExecutor(1, spawn) as in_turn, ProcessPoolExecutor(3, spawn) as together:
        running = {name: in_turn.submit(run, arm, Job.of(groups), **options) for name, arm in arms.items()}
        for name, arm in waiting_arms.items():
            running[name] = together.submit(run, arm, Job.of(groups), **options)
        results = {name: future.result() for name, future in running.items()}
    print_sheet(_sheet(file.name.partition(".json")[0], results))


def best_turn_cap(groups: list[Group]) -> int:
    """Choose in hindsight the cap under which RLOO gets the most signal for its noise and its tokens."""

    def yield_of(cap: int) -> float:
        signal = 0.0
        noise = 0.0
        tokens = 0.0
        for group in groups:
            capped = [
                each._replace(success=each.success and len(each.tokens) <= cap, tokens=each.tokens[:cap])
                for each in group.episodes
            ]
            totals = plain_rloo(group._replace(episodes=capped))
            noise += totals.variance
            tokens += totals.tokens
            # The signal is for the real task, so a long success that the cap has cut counts against it.
            rewards = np.array([each.success for each in capped], dtype=float)
            signal += np.cov(rewards, [each.success for each in group.episodes])[0, 1]
        return max(0.0, signal) ** 2 / (noise * tokens) if noise else 0.0

    longest = max(len(episode.tokens) for group in groups for episode in group.episodes)
    return max(range(1, longest + 1), key=yield_of)


def _sheet(title: str, results: dict[str, Result]) -> Sheet:
    plain, _, ours, *_ = results.values()
    rows = []
    for name, result in results.items():
        row = [name, f"{result.seconds:.0f}", f"{result.generated:,}"]
        ratio = result.seconds_for_signal / plain.seconds_for_signal
        row.append(f"{ratio:.2f} ± {ratio * result.relative_error:.2f}")
        row.append(f"{result.dropped_as_stale:.0f}")
        row.append(_logged(result.verdict))
        rows.append(row)
    seconds_saved = plain.seconds - ours.seconds
    tokens_saved = 1 - ours.generated / plain.generated
    note = (
        "The time to a fixed signal is a ratio to the first row's, with its own standard error. "
        f"Asynchronously, doomcut saved {tokens_saved:.1%} of the tokens, "
        f"and {seconds_saved / plain.seconds:.1%} of the time, which is {seconds_saved:.1f} s."
    )
    header = ["Trainer", "Seconds", "Tokens", "Time to a fixed signal", "Stale rows", "Logged by doomcut"]
    return Sheet(f"A simulation of TRL on {title}", header, rows, note)


def _logged(verdict: dict[str, float | None]) -> str:
    if not verdict:
        return ""
    words = f"{verdict['verdict/seconds_saved_estimated']:.1f} s saved"
    value, low, high = (verdict[f"verdict/speedup_estimated{end}"] for end in ("", "_low", "_high"))
    if value is not None:
        words += f"; {value:.2f}x ({low:.2f} to {high:.2f})"
    return words + ("; paused" if verdict["verdict/aborts_paused"] else "")
