"""Side by side in one run: the gain over `model.generate`, the cost of the tap, and the gain of aborts.

Each repeat plays the same seeded episodes in every mode. The order of the modes is reversed in every other
repeat, so that a machine that drifts favours none of them.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.table import Table

from ...calibration import Cascade
from ...rollout import Collector, Episode, EpisodeSpec, load_config
from ...rollout.draws import draw_episodes
from ...rollout.engines.transformers_engine import load_model
from ...rollout.store import read_manifest
from ...rollout.types import Mode
from ...rollout.worker import load_chat
from ..console import messages, results, show_logs
from .baselines import LockstepEngine, continuous_engine, generation_config, play_batch

FIRST_VISIT = 10**7
"""Past any that the run used, so that the cascade has seen none of these episodes."""


@dataclass(frozen=True)
class Timing:
    episodes: int
    successes: int
    generated: int
    prefilled: int
    seconds: float
    busy: float | None = None


def timed(play: Callable[[], Iterable[Episode]], busy: Callable[[], float | None] = lambda: None) -> Timing:
    started = time.perf_counter()
    episodes = list(play())
    seconds = time.perf_counter() - started
    if errors := [episode.error for episode in episodes if episode.error]:
        raise RuntimeError(f"{len(errors)} episodes failed; the first: {errors[0]}")
    return Timing(
        len(episodes),
        sum(bool(episode.success) for episode in episodes),
        sum(episode.generated_tokens for episode in episodes),
        sum(episode.prefilled_tokens for episode in episodes),
        seconds,
        busy(),
    )


def time_mode(collector: Collector, cascade: Cascade, mode: Mode, specs: list[EpisodeSpec]) -> Timing:
    collector.set_gate(cascade, mode)
    list(collector.play([]))  # starts the scorer, which a job does once
    collector.reset_metrics()
    return timed(partial(collector.play, specs), lambda: collector.metrics()["slots/busy_fraction"])


def measure(
    collector: Collector, cascade: Cascade, episodes: int, repeats: int, batch: int, continuous: bool
) -> dict[str, list[Timing]]:
    config, timings = collector.config, defaultdict(list)
    cases: dict[str, Callable[[list[EpisodeSpec]], Timing]] = {
        mode: partial(time_mode, collector, cascade, mode) for mode in ("off", "shadow", "abort")
    }
    if batch:
        model = load_model(collector.model_path, config.engine.device, config.model.dtype)
        chat = load_chat(config, collector.model_path, model)

        def lockstep(specs: list[EpisodeSpec]) -> Timing:
            engine = LockstepEngine(model, generation_config(config, chat), len(specs[:batch]))
            return timed(partial(play_batch, specs[:batch], config, chat, engine))

        def continuous_batching(specs: list[EpisodeSpec]) -> Timing:
            with continuous_engine(model, config, chat) as engine:
                return timed(partial(play_batch, specs[:batch], config, chat, engine))

        cases |= {"lockstep": lockstep} | ({"continuous": continuous_batching} if continuous else {})

    slots = config.workers.count * config.workers.slots
    cases["off"](list(draw_episodes(config, range(FIRST_VISIT - slots, FIRST_VISIT))))  # grows the caches
    for repeat in range(repeats):
        first = FIRST_VISIT + repeat * episodes
        specs = list(draw_episodes(config, range(first, first + episodes)))
        for name in list(cases)[:: -1 if repeat % 2 else 1]:
            timings[name].append(cases[name](specs))
            messages.print(f"Repeat {repeat + 1}, {name}: {timings[name][-1]}", soft_wrap=True)
    return timings


def report(timings: dict[str, list[Timing]]) -> None:
    def values(name: str, *fields: str) -> np.ndarray:
        return np.array([sum(getattr(timing, field) for field in fields) for timing in timings[name]])

    table = Table(
        "", "Episodes", "Solved", "Generated", "Prefilled", "Episodes/s", "Busy", box=box.SIMPLE_HEAD
    )
    for name, rows in timings.items():
        counts = [values(name, field).sum() for field in ("episodes", "successes", "generated", "prefilled")]
        busy = [timing.busy for timing in rows if timing.busy is not None]
        rate = counts[0] / values(name, "seconds").sum()
        table.add_row(
            name, *(f"{count:,}" for count in counts), f"{rate:.3f}", f"{min(busy):.1%}" if busy else ""
        )
    results.print(table)

    def show(label: str, form: str, part: np.ndarray, whole: np.ndarray) -> None:
        each = part / whole
        spread = f"{each.min():{form}} to {each.max():{form}} in single repeats"
        results.print(f"{label}: {part.sum() / whole.sum():{form}} ({spread})", soft_wrap=True)

    off, shadow, abort = (values(mode, "seconds") for mode in ("off", "shadow", "abort"))
    for name in [name for name in ("lockstep", "continuous") if name in timings]:
        each = values(name, "seconds") / values(name, "episodes")
        show(f"Episodes a second, off over {name}", ".2f", each, off / values("off", "episodes"))
    show("Throughput lost to the tap and the scorer", ".1%", shadow - off, shadow)
    show("Wall-clock time saved by aborts", ".1%", off - abort, off)
    for label, fields in (
        ("Generated", ["generated"]),
        ("Generated and prefilled", ["generated", "prefilled"]),
    ):
        tokens = values("off", *fields)
        show(f"{label} tokens saved", ".1%", tokens - values("abort", *fields), tokens)
    show("Successes kept", ".1%", values("abort", "successes"), values("off", "successes").clip(1))


def main(
    run: Annotated[Path, typer.Argument(help="The folder of a finished `doomcut run`.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings as key=value.")] = None,
    episodes: Annotated[int, typer.Option(min=1, help="In each mode of each repeat.")] = 192,
    repeats: Annotated[int, typer.Option(min=1)] = 4,
    batch: Annotated[int, typer.Option(min=0, help="Episodes in the lockstep batch; 0 leaves it out.")] = 48,
    continuous: Annotated[bool, typer.Option(help="Time transformers' continuous batching too.")] = False,
) -> None:
    show_logs()
    cascade = Cascade.load(run / "cascade.json")
    with Collector(load_config(read_manifest(run).config, overrides or ()), cascade) as collector:
        report(measure(collector, cascade, episodes, repeats, batch, continuous))


if __name__ == "__main__":
    typer.run(main)
