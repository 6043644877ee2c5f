"""What one `Session.check` costs, on invented transcripts, once an online gate has a scorer."""

import time
from concurrent.futures import Future
from typing import Annotated

import numpy as np
import typer

from doomcut.rollout.gating import Gate

from .sheets import Sheet, print_sheet


def prose(characters: int, rng: np.random.Generator) -> str:
    """Words of four digits, from a vocabulary of 5,000."""
    return " ".join(map(str, rng.integers(1000, 6000, characters // 5).tolist()))


def timings(gate: Gate, turns: int, width: int, rng: np.random.Generator) -> list[float]:
    """Times one episode, with replies of 400 characters and observations of 2,000.

    With a `width`, each check also gets log-probabilities and an activation that wide.
    """
    session = gate.start("task")
    wins = rng.random() < 0.5
    messages = []
    seconds = []
    for _ in range(turns):
        result = "Error" if rng.random() > 0.3 + 0.4 * wins else "Found"
        messages.append({"role": "assistant", "content": prose(400, rng)})
        messages.append({"role": "tool", "content": f"{result} {prose(2000, rng)}"})
        signals = {"logprobs": -rng.random(100), "activation": rng.normal(wins, 20, width)} if width else {}
        started = time.perf_counter()
        session.check(messages, **signals)
        seconds.append(time.perf_counter() - started)
    session.finish(float(wins), messages)
    return seconds


def main(episodes: Annotated[int, typer.Option(min=50)] = 200, width: int = 3584) -> None:
    rng = np.random.default_rng(0)
    rows = []
    for name, size in (("Messages alone", 0), ("With log-probabilities and an activation", width)):
        gate = Gate(mode="shadow")
        while not gate.start("task").setup.scored:
            timings(gate, 3, size, rng)
        gate = without_refits(gate)
        short = np.array([timings(gate, 20, size, rng) for _ in range(episodes)])
        long = np.array([timings(gate, 1000, size, rng) for _ in range(episodes // 50)])
        seconds = [
            np.median(short),
            np.median(long[:, :20]),
            np.median(long[:, -20:]),
            np.quantile(short, 0.99),
        ]
        rows.append([name, *(f"{1000 * each:.3f}" for each in seconds)])
    header = ["", "20 turns", "Turns 1 to 20 of 1,000", "Turns 981 to 1,000", "20 turns, p99"]
    print_sheet(Sheet("Milliseconds for a check, at the median", header, rows))


def without_refits(gate: Gate) -> Gate:
    """Returns a copy whose next refit never ends. It would take minutes, and is not what is timed."""
    return Gate.load(gate.snapshot(), spawn=lambda *_: Future())
