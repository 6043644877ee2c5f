"""What one `Session.check` costs, on invented transcripts, once an online gate has a scorer."""

import time
from concurrent.futures import Future

import numpy as np

from doomcut.rollout.gating import Gate
from doomcut.scripts.commands.tables import print_sheet
from doomcut.scripts.report.findings import Sheet


def prose(characters: int, rng: np.random.Generator) -> str:
    """Words of four digits, from a vocabulary of 5,000."""
    return " ".join(map(str, rng.integers(1000, 6000, characters // 5).tolist()))


def timings(gate: Gate, turns: int, width: int, rng: np.random.Generator) -> list[float]:
    """One episode, with replies of 400 characters and observations of 2,000. A `width` adds the signals."""
    session, messages, wins, seconds = gate.start("task"), [], rng.random() < 0.5, []
    for _ in range(turns):
        answer = f"{'Error' if rng.random() > 0.3 + 0.4 * wins else 'Found'} {prose(2000, rng)}"
        messages += [{"role": "assistant", "content": prose(400, rng)}, {"role": "tool", "content": answer}]
        signals = {"logprobs": -rng.random(100), "activation": rng.normal(wins, 20, width)} if width else {}
        started = time.perf_counter()
        session.check(messages, **signals)
        seconds.append(time.perf_counter() - started)
    session.finish(float(wins), messages)
    return seconds


def main(episodes: int = 200, width: int = 3584) -> None:
    rng, rows = np.random.default_rng(0), []
    for name, size in (("Messages alone", 0), ("With log-probabilities and an activation", width)):
        gate = Gate(mode="shadow")
        while not gate.start("task").terms.scored:
            timings(gate, 3, size, rng)
        gate.spawn = lambda *_: Future()  # no further fit, which would take minutes and is not what is timed
        short, long = (
            [timings(gate, turns, size, rng) for _ in range(20 * episodes // turns)] for turns in (20, 1000)
        )
        parts = short, np.array(long)[:, :20], np.array(long)[:, -20:]
        rows.append(
            [
                name,
                *(f"{1000 * np.median(part):.3f}" for part in parts),
                f"{1000 * np.quantile(short, 0.99):.3f}",
            ]
        )
    header = ["", "20 turns", "Turns 1 to 20 of 1,000", "Turns 981 to 1,000", "20 turns, p99"]
    print_sheet(Sheet("Milliseconds for a check, at the median", header, rows))
