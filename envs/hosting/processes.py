"""The worker's end of `env.isolation=process`: a pool of processes, each with one episode at a time."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ..contract import Answer
from ..suite import Suite
from .guard import EnvError

INTERRUPT = signal.SIGUSR2
INTERRUPT_SECONDS = 1.0
"""For a call to give way, so that its environment can be closed. After that its process is killed."""


class _ForkServer:
    """Asks a process that has loaded doomcut, and none of the user's code, for copies of itself.

    That takes milliseconds, and the copies share its memory. multiprocessing's own fork server would import
    the user's script again, and would leave a busy child running when its worker is killed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pipe = None

    def start(self) -> tuple[int, Connection]:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            try:
                pid = self._ask(0, theirs.fileno())
            except (OSError, EOFError):  # it has not been started, or was killed
                self._open()
                pid = self._ask(0, theirs.fileno())
        if pid < 0:
            ours.close()
            raise EnvError(f"no process could be started for the environment: {os.strerror(-pid)}")
        return pid, Connection(ours.detach())

    def end(self, pid: int) -> int:
        """Kill a process and all that it started. Returns its exit code, which is negative for a signal."""
        with self._lock, suppress(OSError, EOFError):
            return self._ask(pid)
        return -signal.SIGKILL

    def _ask(self, pid: int, *files: int) -> int:
        if self._pipe is None:
            raise EOFError
        socket.send_fds(self._pipe, [pid.to_bytes(4)], files)
        answer = self._pipe.recv(4)
        if not answer:
            raise EOFError
        return int.from_bytes(answer, signed=True)

    def _open(self) -> None:
        self._pipe, theirs = socket.socketpair()
        with theirs:
            subprocess.run(
                [sys.executable, "-u", "-m", f"{__package__}.fork_server", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver, which then closes the environments
                check=True,
            )


_fork_server = _ForkServer()
_idle: deque[tuple[int, Connection]] = deque()


class ProcessEnv:
    """An environment in a process, which is reused only after an episode in which nothing went wrong."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._reusable = True
        self._pid = 0
        self._pipe = None
        self._lock = threading.Lock()
        self._running = False
        self._exit_code = 0

    def call(self, method: str, *arguments: Any) -> Answer | None:
        setting = None
        if self._pipe is None:
            if method == "close":
                return None
            setting = pickle.dumps(self._suite), sys.path, os.getcwd(), dict(os.environ)
            self._pid, self._pipe = _take()
        try:
            return self._exchange(self._pipe, method, arguments, setting)
        except BaseException:
            self._reusable = False
            raise
        finally:
            if method == "close":
                self._release(self._pipe)

    def interrupt(self) -> None:
        with self._lock:
            if self._running and self._pid:
                self._reusable = False
                with suppress(ProcessLookupError):
                    os.kill(self._pid, INTERRUPT)
                threading.Timer(INTERRUPT_SECONDS, self._kill_if_running).start()

    def _kill_if_running(self) -> None:
        if self._running:
            self.kill()

    def kill(self) -> None:
        with self._lock:
            if self._pid:
                self._exit_code = _fork_server.end(self._pid)
                self._pid = 0

    def _exchange(self, pipe: Connection, method: str, arguments: tuple, setting: object) -> Answer | None:
        self._running = method != "close"
        try:
            pipe.send((method, arguments, setting))
            answer, failure = pipe.recv()
        except (EOFError, OSError):
            self.kill()
            code = self._exit_code
            how = f"exited with {code}"
            if code < 0:
                how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
            raise EnvError(f"the environment's process {how}") from None
        finally:
            self._running = False
        if failure:
            raise EnvError(*failure)
        return answer

    def _release(self, pipe: Connection) -> None:
        with self._lock:
            if self._reusable and self._pid:
                _idle.append((self._pid, pipe))
                self._pid = 0
                return
        self.kill()
        pipe.close()


def end_idle_processes() -> None:
    with suppress(IndexError):
        while True:
            pid, pipe = _idle.pop()
            _fork_server.end(pid)
            pipe.close()


def _take() -> tuple[int, Connection]:
    while True:
        try:
            pid, pipe = _idle.pop()
        except IndexError:
            return _fork_server.start()
        if not pipe.poll():  # one that waits has nothing to say, unless it has died
            return pid, pipe
        _fork_server.end(pid)
        pipe.close()
