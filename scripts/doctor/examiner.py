"""Runs the checks in a process of their own, so that a crash or a hang costs one check and no more."""

import faulthandler
import multiprocessing
import os
import re
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from ...rollout import Config
from ...rollout.runtime.process import collect_garbage_seldom
from .checks import CHECKS, run_check
from .job import Job
from .lines import Line, Result

IMPORT_SECONDS = 600.0
"""For a new process to import torch, which may lie on a slow shared disk."""
CLOSE_SECONDS = 60.0
LOG_BYTES = 20_000
_VLLM_ERROR = re.compile(
    r"\((?:EngineCore|Worker).* ERROR .*?\] ([\w.]+Error: (?!.*(?:root cause|See stack)).*)"
)
"""vLLM's own exception only points to what its other processes printed."""


class Examiner:
    def __init__(self, config: Config, scratch: Path, timeout: float) -> None:
        self._config = config
        self._scratch = scratch
        self._timeout = timeout
        self._log = scratch / "log"
        self._log.touch()
        self._process: BaseProcess | None = None
        self._started: set[psutil.Process] = set()
        """All that the process has started. Once it has died, nothing else tells them from other people's."""

    def run(self, name: str, failed: set[str]) -> Result:
        offset = self._log.stat().st_size
        seconds = self._timeout
        process = self._process or self._start()
        try:
            self._pipe.send((name, failed))
            answer = self._receive(seconds)
            while not isinstance(answer, Result):
                seconds = answer or self._timeout
                answer = self._receive(seconds)
        except TimeoutError:
            assert process.pid
            os.kill(process.pid, signal.SIGUSR1)  # it prints where each of its threads is
            time.sleep(0.5)
            self._kill()
            remedy = "The JSON file shows where it waited. If the machine is only slow, raise --timeout."
            line = Line("FAIL", f"it hangs: no answer in {seconds:g} s")
            answer = Result(name, [replace(line, remedy=f"{remedy} {CHECKS[name].remedy}")])
        except (EOFError, OSError):
            process.join(5)
            self._kill()
            answer = Result(name, [Line("FAIL", f"it crashed: {_ending(process.exitcode)}")])
        if not answer.failed:
            return answer
        if self._config.runtime == "ray":
            time.sleep(1)  # what workers print comes by way of Ray's log monitor
        with self._log.open("rb") as log:
            log.seek(offset)
            output = log.read()
        causes = _VLLM_ERROR.findall(output.decode(errors="replace"))
        if causes:
            lines = [replace(line, text=f"{line.text}; vLLM said: {causes[-1]}") for line in answer.lines]
            answer = replace(answer, lines=lines)
        return replace(answer, log=_ends(output))

    def close(self, gently: bool = True) -> None:
        try:
            if self._process and gently:
                with suppress(EOFError, OSError):
                    self._pipe.send(None)
                    self._receive(CLOSE_SECONDS)
        finally:
            self._kill()

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._config, self._scratch, self._log, theirs))
        self._process.start()
        theirs.close()
        self._importing = True
        return self._process

    def _receive(self, seconds: float) -> Result | float:
        """A result, or a new limit in seconds, where 0 stands for the usual one."""
        assert self._process
        deadline = time.monotonic() + (IMPORT_SECONDS if self._importing else seconds)
        while not self._pipe.poll(0.5):
            self._note_children()
            if not self._process.is_alive():  # its children may hold the pipe open
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError
        self._note_children()
        self._importing = False
        return self._pipe.recv()

    def _note_children(self) -> None:
        if self._process and self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                self._started.update(psutil.Process(self._process.pid).children(recursive=True))

    def _kill(self) -> None:
        if not self._process:
            return
        self._note_children()
        self._process.kill()
        for process in self._started:
            with suppress(psutil.NoSuchProcess):  # also if its id has gone to another process
                process.kill()
        self._process.join(CLOSE_SECONDS)
        self._pipe.close()
        self._process = None
        self._started = set()


def _serve(config: Config, scratch: Path, log: Path, pipe: Connection) -> None:
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()
    collect_garbage_seldom()
    from . import reference  # noqa: F401  (so that no check's time limit is spent on importing torch)

    pipe.send(0.0)
    job = Job(config, scratch, pipe.send)
    try:
        while order := pipe.recv():
            result = run_check(job, *order)
            sys.stdout.flush()
            pipe.send(result)
    finally:
        job.close()
    pipe.send(0.0)


def _end_with_parent(scratch: Path) -> None:
    """If doctor is killed outright, a check that hangs would hold the GPUs for ever."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _ending(code: int | None) -> str:
    if code == -signal.SIGKILL:
        return "its process was killed, as the kernel does when memory runs out"
    if code is not None and code < 0:
        return f"its process got the signal {-code} ({signal.strsignal(-code)})"
    return f"its process exited with status {code}"


def _ends(output: bytes) -> str:
    """Keep a log's first and last lines. They stay whole, since half a secret could not be recognised."""
    if len(output) > 2 * LOG_BYTES:
        head = output[:LOG_BYTES].rpartition(b"\n")[0]
        tail = output[-LOG_BYTES:].partition(b"\n")[2]
        output = head + b"\n[...]\n" + tail
    return output.decode(errors="replace")
