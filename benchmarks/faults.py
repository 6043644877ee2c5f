"""Kill workers, the scorer, a node and the driver during one collection, and count its episodes.

Two Ray nodes on loopback hold a worker each. A killed node is replaced, and a killed driver is resumed.
"""

import itertools
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from doomcut.rollout import StopReason, load_config, read_episodes
from doomcut.rollout.runtime.cluster import connected
from doomcut.rollout.storage.runs import read_manifest
from doomcut.scripts.console import messages, results

from .processes import actors, is_collecting, kill_tree, start_collection, start_node, summary

VICTIMS = ("worker", "scorer", "node", "driver")
NODE_CPUS = 2
LAST_KILL = 0.85
"""The share of the episodes by which the kills are due."""


def collect_under_fire(job: Path, cascade: Path, out: Path, address: str, due: list[int]) -> Counter[str]:
    """Kills one victim after another, as the episodes reach the counts in `due`. Returns the kills."""
    killed: Counter[str] = Counter()
    victims, rng = itertools.cycle(VICTIMS), random.Random(0)
    node, driver = start_node(address, NODE_CPUS, out.parent), start_collection(job, cascade, out)
    try:
        victim, seen = next(victims), summary(out)
        while is_collecting(driver, out):
            time.sleep(0.05)
            now = summary(out)
            if killed.total() == len(due) or now == seen or now["episodes/total"] < due[killed.total()]:
                continue
            if victim == "driver":
                kill_tree(driver)
                driver = start_collection(job, cascade, out)
            elif victim == "node":
                kill_tree(node)
                node = start_node(address, NODE_CPUS, out.parent)
            elif running := list(actors("RolloutWorker" if victim == "worker" else "ScorerActor")):
                rng.choice(running).kill()
            else:
                continue
            messages.print(f"Killed the {victim} at {now['episodes/total']:,} episodes")
            killed[victim] += 1
            victim, seen = next(victims), summary(out)
    finally:
        kill_tree(driver)
        kill_tree(node)
    return killed


def main(
    run: Annotated[Path, typer.Argument(help="The folder of a `doomcut run`, for its config and cascade.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings as key=value.")] = None,
    episodes: Annotated[int, typer.Option(min=1)] = 10_000,
    kills: Annotated[int, typer.Option(min=0)] = 32,
) -> None:
    started = time.monotonic()
    with connected(None, NODE_CPUS), tempfile.TemporaryDirectory(prefix="doomcut-") as scratch:
        import ray

        address, job, out = ray.get_runtime_context().gcs_address, Path(scratch, "job"), Path(scratch, "out")
        settings = f"episodes={episodes}", "workers.count=2", f"workers.cpus={NODE_CPUS}", "engine.device=cpu"
        watched = "runtime=ray", f"ray.address={address}", "wandb.mode=offline", "wandb.interval=0.2"
        chosen = [*settings, *watched, "gate.mode=abort", *(overrides or ())]
        config = load_config(read_manifest(run).config, chosen)
        job.write_text(config.model_dump_json())
        due = [int(LAST_KILL * episodes * (number + 1) / kills) for number in range(kills)]
        killed = collect_under_fire(job, run / "cascade.json", out, address, due)
        visits, errors = Counter[int](), 0
        for episode in read_episodes(out):
            visits[episode.spec.visit] += 1
            errors += episode.stop_reason == StopReason.ERROR
        metrics = summary(out)
    lost, twice = len(set(range(episodes)) - set(visits)), visits.total() - len(visits)
    results.print(
        f"Kills: {', '.join(f'{name} {killed[name]}' for name in VICTIMS)}\n"
        f"Episodes: {visits.total():,} stored, {lost} lost, {twice} twice, {errors} errors\n"
        f"Run again: {metrics['episodes/retried']:,}; aborted: {metrics['episodes/aborted']:,}; "
        f"turns without a score: {metrics['gate/unanswered']:,}; {time.monotonic() - started:.0f} s"
    )
    if lost or twice:
        raise typer.Exit(1)
