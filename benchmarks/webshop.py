"""WebShop's speed and memory: on a catalogue of yours, and on an invented one of the full size."""

import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import typer

from doomcut.envs import ANY_TEXT
from doomcut.envs.webshop.catalogue import Catalogue, open_catalogue, prepare
from doomcut.envs.webshop.env import WebShopEnv
from doomcut.scripts.console import messages, results, show_logs

from .invented_shop import write_shop

TURNS = 10
app = typer.Typer(add_completion=False)


def queries(catalogue: Catalogue, count: int) -> list[str]:
    """Whole instructions without their price, which are longer than most that agents type."""
    goals = random.Random(0).choices(range(catalogue.goal_count("synthetic")), k=count)
    return [catalogue.goal("synthetic", number).wish for number in goals]


@app.command()
def steps(
    data_dir: Annotated[Path, typer.Argument(help="The original files, or a prepared catalogue.")],
    episodes: Annotated[int, typer.Option(min=1)] = 1000,
) -> None:
    """Episodes that are all open at once take turns: each searches, then clicks at random, but never buys."""
    wanted, rng = queries(open_catalogue(data_dir), episodes), random.Random(0)
    before = psutil.Process().memory_info().rss
    envs = [WebShopEnv(data_dir) for _ in range(episodes)]
    infos = [env.reset(seed=seed)[1] for seed, env in enumerate(envs)]
    seconds: dict[str, list[float]] = {"search": [], "click": []}
    for _ in range(TURNS):
        for index, env in enumerate(envs):
            action = rng.choice([name for name in infos[index]["actions"] if name != "click[buy now]"])
            action, started = action.replace(ANY_TEXT, wanted[index]), time.perf_counter()
            infos[index] = env.step(action)[4]
            seconds[action.partition("[")[0]].append(time.perf_counter() - started)
    added = psutil.Process().memory_info().rss - before
    for kind, times in (seconds | {"step": seconds["search"] + seconds["click"]}).items():
        results.print(f"Mean {kind}: {1000 * np.mean(times):.3f} ms ({len(times):,} of them)")
    results.print(f"{episodes:,} open episodes added {added / 1e6:.1f} MB")


def _prepare(source: Path, out: Path) -> tuple[float, float]:
    show_logs()
    started = time.perf_counter()
    prepare(source, out, full=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, peak


@app.command()
def full(
    products: Annotated[int, typer.Option(min=1)] = 1_181_436,
    searches: Annotated[int, typer.Option(min=1)] = 300,
) -> None:
    """It needs about 10 GB in TMPDIR."""
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "catalogue")
        messages.print(f"Inventing {products:,} products")
        write_shop(source, products)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, peak = fresh.submit(_prepare, source, out).result()
        sizes = [sum(path.stat().st_size for path in folder.iterdir()) / 1e9 for folder in (source, out)]
        results.print(
            f"INVENTED catalogue: {products:,} products, {sizes[0]:.2f} GB; prepared, {sizes[1]:.2f} GB"
        )
        results.print(f"Preparing took {seconds:,.0f} s and at most {peak / 1e9:.2f} GB")

        started = time.perf_counter()
        WebShopEnv(out).reset(seed=0)
        results.print(f"Opening it and starting an episode took {time.perf_counter() - started:.3f} s")
        catalogue, times = open_catalogue(out), []
        for query in queries(catalogue, searches):
            started = time.perf_counter()
            catalogue.search(query)
            times.append(1000 * (time.perf_counter() - started))
        results.print("Search: median {:.1f} ms, p90 {:.1f} ms".format(*np.percentile(times, [50, 90])))
