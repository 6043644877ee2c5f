"""Side by side in one run: the gain over `model.generate`, the cost of the tap, and the gain of aborts.

Each repeat plays the same seeded episodes in every mode, on workers started afresh, so that no mode finds
another's prompts in a cache and `off` has no tap at all. Every other repeat reverses the order of the modes,
so that a machine that drifts favours none of them.
"""

import gc
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from doomcut.calibration import Cascade
from doomcut.rollout import Collector, Config, Episode, EpisodeSpec, load_config
from doomcut.rollout.agent.loading import load_chat
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.engines.hf.engine import load_model
from doomcut.rollout.runtime.cluster import connected
from doomcut.rollout.storage.runs import read_manifest
from doomcut.scripts.console import messages, results

from .baselines import LockstepEngine, continuous_engine, generation_config, play_batch
from .sheets import Sheet, print_sheet

MODES = ("off", "shadow", "abort")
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
    estimated: float = 0.0
    """The wall-clock seconds that its own metrics say that aborts saved."""


def timed(label: str, play: Callable[[], Iterable[Episode]]) -> Timing:
    started = time.perf_counter()
    episodes = list(play())
    seconds = time.perf_counter() - started
    if errors := [episode.error for episode in episodes if episode.error]:
        raise RuntimeError(f"{len(errors)} episodes failed; the first: {errors[0]}")
    messages.print(f"{label}: {len(episodes)} episodes in {seconds:.1f} s")
    return Timing(
        len(episodes),
        sum(bool(episode.success) for episode in episodes),
        sum(episode.generated_tokens for episode in episodes),
        sum(episode.prefilled_tokens for episode in episodes),
        seconds,
    )


def unseen(config: Config, count: int, repeat: int = 0) -> list[EpisodeSpec]:
    first = FIRST_VISIT + repeat * count
    return list(draw_episodes(config, range(first, first + count)))


def time_modes(
    config: Config, cascade: Cascade, episodes: int, repeats: int, warm_up: bool = False
) -> tuple[dict[str, list[Timing]], str]:
    """The timings by mode, and where the model is."""
    timings: dict[str, list[Timing]] = {mode: [] for mode in MODES}
    model_path = config.model.name
    with connected(config.ray.address) if config.runtime == "ray" else nullcontext():
        for repeat in range(repeats):
            for mode in MODES[:: -1 if repeat % 2 else 1]:
                with Collector(load_config(config, [f"gate.mode={mode}"]), cascade) as collector:
                    slots = collector.config.workers.count * collector.config.workers.slots
                    # Even with no episodes, this starts the scorer.
                    list(collector.play(unseen(config, slots * warm_up, -1)))
                    collector.reset_metrics()
                    timing = timed(mode, partial(collector.play, unseen(config, episodes, repeat)))
                    metrics, devices = collector.metrics(), collector.meter.devices
                    estimated = (metrics["saved/gpu_seconds_estimated"] or 0) / devices
                    timings[mode].append(
                        replace(timing, busy=metrics["slots/busy_fraction"], estimated=estimated)
                    )
                    model_path = collector.model_path
                gc.collect()  # under runtime=local, its engine would hold on to the GPU
    return timings, model_path


def time_baselines(
    config: Config, model_path: str, lockstep: int, continuous: int
) -> dict[str, list[Timing]]:
    """One batch of each, in this process, with all of the machine's threads."""
    model = load_model(model_path, config.engine.device, config.model.dtype)
    chat, timings = load_chat(config, model_path), {}
    messages.print(f"Baselines on {model.device}, with {torch.get_num_threads()} threads")
    if lockstep:
        engine = LockstepEngine(model, generation_config(config, chat), lockstep)
        play = partial(play_batch, unseen(config, lockstep), config, chat, engine)
        timings["lockstep"] = [timed("lockstep", play)]
    if continuous:
        with continuous_engine(model, config, chat) as engine:
            play = partial(play_batch, unseen(config, continuous), config, chat, engine)
            timings["continuous"] = [timed("continuous", play)]
    return timings


def report(timings: dict[str, list[Timing]]) -> None:
    def values(name: str, *fields: str) -> np.ndarray:
        return np.array([sum(getattr(timing, field) for field in fields) for timing in timings[name]])

    def rate(name: str, field: str) -> float:
        return values(name, field).sum() / values(name, "seconds").sum()

    def share(label: str, part: np.ndarray, whole: np.ndarray) -> None:
        each = ", ".join(f"{value:.1%}" for value in part / whole)
        results.print(f"{label}: {part.sum() / whole.sum():.1%} (by repeat: {each})", soft_wrap=True)

    rows, counted = [], ("episodes", "successes", "generated", "prefilled")
    for name, repeats in timings.items():
        counts = [f"{values(name, field).sum():,}" for field in counted]
        busy = [timing.busy for timing in repeats if timing.busy is not None]
        rows.append([name, *counts, f"{rate(name, 'episodes'):.3f}", f"{min(busy):.1%}" if busy else ""])
    header = ["", "Episodes", "Solved", "Generated", "Prefilled", "Episodes/s", "Busy"]
    print_sheet(Sheet("Throughput", header, rows))
    for name in list(timings)[len(MODES) :]:
        episodes, tokens = (rate("off", field) / rate(name, field) for field in ("episodes", "generated"))
        results.print(
            f"off over {name}: {episodes:.1f} x the episodes/s, {tokens:.1f} x the generated tokens/s"
        )

    off, shadow, abort = (values(mode, "seconds") for mode in MODES)
    # On a GPU, rounding depends on the batch, so the two modes need not generate the same tokens.
    plain = values("shadow", "generated") * off / values("off", "generated")
    share("Throughput lost to the tap and the scorer", shadow - plain, shadow)
    share("Wall-clock time saved by aborts", off - abort, off)
    share("The same, as the gated runs estimate it", values("abort", "estimated"), off)
    for label, fields in (
        ("Generated", ["generated"]),
        ("Generated and prefilled", ["generated", "prefilled"]),
    ):
        tokens = values("off", *fields)
        share(f"{label} tokens saved", tokens - values("abort", *fields), tokens)
    share("Successes kept", values("abort", "successes"), values("off", "successes").clip(1))


def main(
    run: Annotated[Path, typer.Argument(help="The folder of a finished `doomcut run`.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings as key=value.")] = None,
    episodes: Annotated[int, typer.Option(min=1, help="In each mode of each repeat.")] = 192,
    repeats: Annotated[int, typer.Option(min=1)] = 4,
    lockstep: Annotated[int, typer.Option(min=0, help="Episodes for a batched `model.generate` loop.")] = 0,
    continuous: Annotated[
        int, typer.Option(min=0, help="Episodes for transformers' continuous batching.")
    ] = 0,
    warm_up: Annotated[
        bool, typer.Option("--warm-up", help="First run an episode in each slot, untimed, as a GPU needs.")
    ] = False,
) -> None:
    config = load_config(read_manifest(run).config, overrides or ())
    timings, model_path = time_modes(config, Cascade.load(run / "cascade.json"), episodes, repeats, warm_up)
    if lockstep or continuous:
        timings |= time_baselines(config, model_path, lockstep, continuous)
    report(timings)
