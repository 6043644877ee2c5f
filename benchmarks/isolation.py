"""What `env.isolation=process` adds to a step, and to an episode, of TextCraft."""

import asyncio
import time

import numpy as np

from doomcut.envs import GymSuite
from doomcut.rollout.agent.async_env import AsyncEnv

from .sheets import Sheet, print_sheet


async def episode(suite: GymSuite, steps: int) -> tuple[list[float], float]:
    """The seconds of each step, and of the reset and the close together."""
    env, seconds, started = AsyncEnv(suite), [], time.perf_counter()
    await env.reset("slime block", 0)
    for _ in range(steps):
        asked = time.perf_counter()
        await env.step("inventory")
        seconds.append(time.perf_counter() - asked)
    await env.close()
    return seconds, time.perf_counter() - started - sum(seconds)


async def measure(episodes: int, steps: int, slots: int) -> list[list[str]]:
    """The two take turns, so that both meet the same machine."""
    suites = [GymSuite(id="doomcut.envs:TextCraftEnv", isolation=kind) for kind in ("thread", "process")]
    alone: list[list[tuple[list[float], float]]] = [[] for _ in suites]
    crowded: list[list[float]] = [[] for _ in suites]
    for _ in range(episodes):
        for suite, results in zip(suites, alone, strict=True):
            results.append(await episode(suite, steps))
    for _ in range(6):
        for suite, seconds in zip(suites, crowded, strict=True):
            started = time.perf_counter()
            await asyncio.gather(*(episode(suite, steps) for _ in range(slots)))
            seconds.append((time.perf_counter() - started) / (slots * steps))
    rows = []
    for suite, (first, *rest), busy in zip(suites, alone, crowded, strict=True):
        each, around = zip(*rest, strict=True)
        figures = np.median(each), np.quantile(each, 0.99), np.median(busy[1:]), np.median(around), first[1]
        rows.append([suite.isolation, *(f"{1000 * figure:.3f}" for figure in figures)])
    return rows


def main(episodes: int = 300, steps: int = 20, slots: int = 64) -> None:
    header = ["", "Step", "Step, p99", f"Step, {slots} at once", "Reset and close", "The first reset"]
    print_sheet(Sheet("Milliseconds, at the median", header, asyncio.run(measure(episodes, steps, slots))))
