"""The proxy's gate, which is refitted and saved while requests go on."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from ...probes.features import OWN_SIGNAL
from ..gating import Gate, files
from ..gating.controller import FrozenController
from ..gating.predictor import Predictor
from ..gating.settings import Settings

_ONLINE = ("guarantee", "window", "refit_every", "baseline", "stopping", "stop_successes", "skip_below")
_FIXED_BY_FIT = ("delta", "scorer", "cost")


class ServedGate(Gate):
    @classmethod
    def resume(cls, saved: Path, source: Path | None, settings: dict[str, Any]) -> Self:
        """The gate in `saved`, or else the one in `source`, or else a new one."""
        try:  # `Gate.load` compares settings, and those from a command line are text
            settings = Settings.model_validate(settings).model_dump(include=set(settings))
        except ValidationError as error:
            problems = (f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
            raise ValueError(f"bad settings of the gate: {'; '.join(problems)}") from None
        given = source and cls.load(source, **settings)
        if (saved / files.STATE).exists():
            gate = cls.load(saved, **settings)
            if given and _cascade(given) != _cascade(gate):
                raise ValueError(f"{saved} holds another gate than {source}; choose another --out")
        else:
            unskipped: dict[str, Any] = {"skip_below": 0}  # the learner may save no time on zero advantages
            gate = given or cls(**unskipped | settings)
        if _cascade(gate) and (unused := [name for name in (*_ONLINE, *_FIXED_BY_FIT) if name in settings]):
            raise ValueError(f"a calibrated cascade cannot take the setting {unused[0]}")
        if gate.settings.mode == "abort" and not (_cascade(gate) or gate.settings.audit_probability):
            raise ValueError("an online gate needs audit_probability above 0")
        if _needs_more(gate.controller.preview().predictor):
            raise ValueError(
                f"{source or saved} needs activations, log-probabilities or a judge, and a proxy has only "
                "messages. Make a cascade from transcripts, with `doomcut calibrate`"
            )
        return gate


def _cascade(gate: Gate) -> str | None:
    return gate.controller.cascade.digest if isinstance(gate.controller, FrozenController) else None


def _needs_more(predictor: Predictor | None) -> bool:
    signals = predictor.signals if predictor else ()
    unseen = any(name.startswith(OWN_SIGNAL) or "logprob" in name for name in signals)
    return unseen or (predictor is not None and predictor.layer is not None)


class Fitter:
    """Fits in a process of its own, since a thread would hold the interpreter's lock for seconds."""

    def __init__(self) -> None:
        self._context = get_context("spawn")
        self._watched, self._held = self._context.Pipe(duplex=False)
        self._pool: ProcessPoolExecutor | None = None

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future:
        self._pool = self._pool or ProcessPoolExecutor(1, self._context, _follow, (self._watched,))
        try:
            return self._pool.submit(function, *arguments)
        except BrokenExecutor:  # its process was killed
            self._pool = None
            return self.submit(function, *arguments)

    def close(self) -> None:
        self._held.close()
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _follow(proxy: Connection) -> None:
    """Yield the CPU to the proxy, and end when it does, even in the middle of a fit."""

    def wait() -> None:
        proxy.poll(None)
        os._exit(0)

    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
