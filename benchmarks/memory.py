"""Memory and time over one long `doomcut collect`, on the simulated engine of the scale benchmark."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer
from rich import box
from rich.table import Table

from doomcut.rollout import load_config
from doomcut.scripts.console import results

from .processes import actors, is_collecting, kill_tree, start_collection, summary
from .scale import SETTINGS, simulated_cascade

PARTS = 10


def watch(driver: psutil.Popen, out: Path, episodes: int) -> list[list[float]]:
    """A row for each tenth: episodes, seconds, and the peak bytes of the driver, a worker and a scorer."""
    rows: list[list[float]] = []
    watched: list[list[psutil.Process]] = []
    peaks = [0, 0, 0]
    while len(rows) < PARTS:
        running = is_collecting(driver, out)
        if (now := summary(out))["episodes/total"]:
            watched = watched or [[driver], list(actors("RolloutWorker")), list(actors("ScorerActor"))]
        for index, processes in enumerate(watched if running else []):
            with suppress(psutil.NoSuchProcess):
                peaks[index] = max([peaks[index], *(process.memory_info().rss for process in processes)])
        while now["episodes/total"] >= episodes * (len(rows) + 1) / PARTS:
            rows.append([now["episodes/total"], now["time/wall_seconds"], *peaks])
        time.sleep(0.1)
    return rows


def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings as key=value.")] = None,
    episodes: Annotated[int, typer.Option(min=PARTS)] = 100_000,
) -> None:
    settings = f"episodes={episodes}", "engine.options.seconds=0.01", "workers.slots=128", "limits.turns=8"
    config = load_config(
        SETTINGS, [*settings, "wandb.mode=offline", "wandb.interval=0.5", *(overrides or ())]
    )
    with tempfile.TemporaryDirectory(prefix="doomcut-") as scratch:
        job, cascade, out = (Path(scratch, name) for name in ("job", "cascade.json", "out"))
        job.write_text(config.model_dump_json())
        simulated_cascade().save(cascade)
        driver = start_collection(job, cascade, out)
        try:
            rows = watch(driver, out, episodes)
            driver.wait()
        finally:
            kill_tree(driver)
    table = Table(
        "Episodes", "Seconds", "ms each", "Driver MB", "Worker MB", "Scorer MB", box=box.SIMPLE_HEAD
    )
    for count, seconds, *peaks in rows:
        sizes = (f"{peak / 1e6:.0f}" for peak in peaks)
        table.add_row(f"{count:,}", f"{seconds:.1f}", f"{1000 * seconds / count:.2f}", *sizes)
    results.print("SIMULATED engine; real actors, store and W&B client. Peak resident memory so far.")
    results.print(table)
