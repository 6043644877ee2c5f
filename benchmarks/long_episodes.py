"""How long the gate holds its caller, and how much memory it takes, on invented episodes of 100 turns."""

import gc
import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
import psutil
import typer

from doomcut import Gate

from .check import prose
from .sheets import Sheet, print_sheet

TURNS = 100
PARTS = 4


class Memory:
    """Samples the memory of this process and of the fitting process, and keeps the peaks."""

    def __init__(self) -> None:
        self.own = 0
        self.with_fitter = 0
        self.done = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        process = psutil.Process()
        while not self.done.wait(0.1):
            with suppress(psutil.NoSuchProcess):
                own = process.memory_info().rss
                children = sum(child.memory_info().rss for child in process.children())
                self.own = max(self.own, own)
                self.with_fitter = max(self.with_fitter, own + children)

    def take_peaks(self) -> list[str]:
        peaks = [f"{each / 1e6:.0f}" for each in (self.own, self.with_fitter)]
        self.own = 0
        self.with_fitter = 0
        return peaks


class Loop:
    """Runs episodes with no pause for a model, and times each call of the gate by the clock."""

    def __init__(self, gate: Gate, width: int) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._gate = gate
        self._width = width
        self._rng = np.random.default_rng(0)
        self._replies = [prose(400, self._rng) for _ in range(1000)]
        self._answers = [prose(2000, self._rng) for _ in range(1000)]

    def run_episode(self, task: str) -> None:
        rng = self._rng
        wins = rng.random() < 0.5
        session = self._timed("start", self._gate.start, task)
        messages = []
        for turn in range(1, TURNS + 1):
            result = "Error" if rng.random() < (0.2 if wins else 0.25) else "Found"
            messages.append({"role": "assistant", "content": self._replies[rng.integers(1000)]})
            messages.append({"role": "tool", "content": f"{result} {self._answers[rng.integers(1000)]}"})
            signals = {"activation": rng.normal(wins, 20, self._width)} if self._width else {}
            if turn < TURNS:
                self._timed("check", session.check, messages, **signals)
        self._timed("finish", session.finish, float(wins), messages)

    def _timed(self, name: str, call: Any, *arguments: object, **signals: object) -> Any:
        started = time.perf_counter()
        result = call(*arguments, **signals)
        self.seconds[name].append(time.perf_counter() - started)
        return result


def main(
    episodes: Annotated[int, typer.Option(min=PARTS)] = 4000,
    width: Annotated[int, typer.Option(help="Of a hidden state for each turn. 0 gives none.")] = 0,
) -> None:
    gc.unfreeze()  # a user's process has Python's own settings, and its pauses count
    gc.set_threshold(700)
    # In shadow mode, every episode runs all its turns, which is the most work.
    gate = Gate(mode="shadow")
    loop = Loop(gate, width)
    memory = Memory()
    peaks = []
    for _ in range(PARTS):
        for number in range(episodes // PARTS):
            loop.run_episode(f"task {number}")
        metrics = gate.metrics()
        peaks.append([f"{metrics['episodes/total']:,}", str(metrics["gate/fits"]), *memory.take_peaks()])
    memory.done.set()
    times = []
    for name, seconds in loop.seconds.items():
        quantiles = np.quantile(seconds, [0.5, 0.99, 0.999, 1])
        times.append([name, f"{len(seconds):,}", *(f"{1000 * each:.2f}" for each in quantiles)])
    print_sheet(Sheet("Milliseconds by the clock", ["", "Calls", "Median", "p99", "p99.9", "Longest"], times))
    print_sheet(Sheet("Peak memory in MB", ["Episodes", "Fits", "The caller", "With the fitter"], peaks))
