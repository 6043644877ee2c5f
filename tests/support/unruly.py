"""Environments and a parser that do whatever they can to lose a record. This is quick to import."""

import asyncio
import ctypes
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from support.envs import TextEnv


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


def kinds_of(kind=BaseException):
    return {kind} | {each for child in kind.__subclasses__() for each in kinds_of(child)}


BUILT_IN = sorted((each for each in kinds_of() if each.__module__ == "builtins"), key=str)
RAISED = [*BUILT_IN, *[SystemExit, KeyboardInterrupt, StopIteration, GeneratorExit] * 4]
RAISED += [asyncio.CancelledError, Unprintable] * 5
TEXTS = ["", os.fsdecode(b"caf\xe9"), "\ud83d", "\0", "<|end|>", "{0} %s ${a}", "\x1b[2J", "é" * 300]
NUMBERS = [np.nan, np.inf, -np.inf, 1e308, -1e308, 10**400, 1e30, -1e30, 1j, None, "1", np.float16(0.5), True]
ENDINGS = [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGSTOP]


def throw(rng):
    raise rng.choice(RAISED)(rng.choice(TEXTS))


def spin(stubborn=False):
    while True:
        try:
            while True:
                pass
        except BaseException:
            if not stubborn:
                raise


def first_time(marker):
    return not marker.exists() and not marker.touch()


class Chaos(TextEnv):
    """Its faults follow from `salt` and the seed. `lethal` is the chance of one that ends its process."""

    def __init__(self, folder, salt, lethal=0.0):
        self.folder, self.salt, self.lethal = Path(folder), salt, lethal

    def reset(self, *, seed=None, options=None):
        self.rng, self.seed = random.Random(f"{self.salt} {seed}"), seed
        (self.folder / f"started-{seed}").touch()
        return self.misbehave(), {}

    def step(self, action):
        text, rng = self.misbehave(), self.rng
        reward = rng.choice(NUMBERS) if rng.random() < 0.06 else rng.choice([0, 0.5])
        return (
            text,
            reward,
            rng.random() < 0.3,
            rng.random() < 0.05,
            {"success": rng.choice(NUMBERS), 1: self},
        )

    def close(self):
        self.misbehave()

    def misbehave(self):
        rng = self.rng
        if rng.random() < 0.05:
            throw(rng)
        if rng.random() < 0.004:
            rng.choice([spin, lambda: time.sleep(3)])()
        lethal, how = rng.random() < self.lethal, rng.choice(ENDINGS)
        if lethal and first_time(self.folder / f"killed-{self.seed}"):
            os.kill(os.getpid(), how)
        return rng.choice(TEXTS) if rng.random() < 0.3 else "ok"


def parse(reply):
    rng = random.Random(reply)
    if rng.random() < 0.03:
        throw(rng)
    return rng.choice([None, 7, *TEXTS]) if rng.random() < 0.2 else reply


def exit_a_generator(reply):
    raise GeneratorExit("from the parser")


class Named(TextEnv):
    """Its first step does what its task says. It leaves a trace in `folder` when it opens and closes."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        self.task, self.seed, self.steps = options["task"], seed, 0
        (self.folder / f"open-{seed}").touch()
        if self.task.startswith("bad"):
            raise LookupError("no such task")
        if self.task == "seeds the globals":
            random.seed(seed)
            time.sleep(0.01)
            return str(random.random()), {}
        return "Go.", {}

    def step(self, action):
        self.steps += 1
        if self.task == "tenths":
            return "ok", 0.1, self.steps == 10, False, {}
        if self.task.startswith("shaped"):
            return "ok", 0.7, True, False, {"is_success": True} if self.task == "shaped, and says" else {}
        if self.task.startswith("costs"):
            return "ok", 0, False, False, {"success": False} if self.task == "costs, and says" else {}
        if self.task in ("slow", "slow to close"):
            time.sleep(1.5 * (self.task == "slow"))
            return "ok", 0, self.task != "slow", False, {}
        DEEDS.get(self.task, lambda _: None)(self)
        return f"{os.getpid()} {action}", 1, True, False, {}

    def close(self):
        time.sleep(1.5 * (self.task == "slow to close"))
        if self.task == "spins as it closes":
            spin()
        (self.folder / f"open-{self.seed}").unlink(missing_ok=True)


def _raising(error):
    def deed(_):
        raise error

    return deed


def _read_a_cancelled_future(_):
    (future := Future()).cancel()
    future.result()


def _start_a_program(env):
    program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (env.folder / "program").write_text(str(program.pid))
    spin(stubborn=True)


DEEDS = {
    "surrogate": _raising(OSError(os.fsdecode(b"caf\xe9"))),
    "cancelled": _raising(asyncio.CancelledError()),
    "cancelled future": _read_a_cancelled_future,
    "stop iteration": lambda _: next(iter(())),
    "exits": lambda _: sys.exit(2),
    "interrupts": _raising(KeyboardInterrupt()),
    "unprintable": _raising(Unprintable()),
    "spins": lambda _: spin(),
    "spins stubbornly": lambda _: spin(stubborn=True),
    "holds the interpreter": lambda _: ctypes.PyDLL(None).system(b"sleep 600"),
    "starts a program": _start_a_program,
    "crashes": lambda _: os.kill(os.getpid(), signal.SIGSEGV),
    "ends its process": lambda _: os._exit(3),
    "forks": lambda _: os.fork(),
    "uses signals": lambda _: (signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(1)),
    "uses asyncio": lambda _: asyncio.get_event_loop().run_until_complete(asyncio.sleep(0)),
    "moves": lambda _: os.chdir("/"),
}
